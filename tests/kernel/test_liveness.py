from hlow.kernel.builder import Builder
from hlow.kernel.ir import I32, I64, Unit
from hlow.kernel.render import llvm
from hlow.target import cpu


def test_an_unused_intrinsic_is_kept_only_if_it_has_an_effect():
    b = Builder(Unit(cpu.host()), "unused", [I32])
    b.call_intrinsic("llvm.readcyclecounter", I64)
    b.intrinsic("llvm.bswap.i32", I32, *b.parameters)
    text = llvm.render([b.function], b.machine)
    assert "call i64 @llvm.readcyclecounter()" in text and "bswap" not in text
