import subprocess
import sys

import pytest

from hlow.errors import HlowError
from hlow.target import cpu
from hlow.toolchain import llvm_driver, native
from hlow.toolchain.workers import in_worker

SUM = """
define i64 @sum(ptr %data, i64 %count) {
start:
  br label %loop
loop:
  %n = phi i64 [0, %start], [%next, %loop]
  %total = phi i64 [0, %start], [%more, %loop]
  %row = mul i64 %n, 37
  %at = getelementptr i64, ptr %data, i64 %row
  %x = load i64, ptr %at
  %more = add i64 %total, %x
  %next = add i64 %n, 1
  %goes_on = icmp slt i64 %next, %count
  br i1 %goes_on, label %loop, label %end
end:
  ret i64 %more
}
"""


@pytest.mark.parametrize("output", ["object", "assembly", "text"])
def test_a_worker_gives_what_this_process_gives(output):
    request = native.request(SUM, cpu.host(), output)
    assert in_worker(request, "cpu") == llvm_driver.run(request)


def test_a_request_that_fails_leaves_no_flag_set():
    lean = native.request(SUM, cpu.host(), "assembly")
    plain = lean._replace(flags=())
    with pytest.raises(RuntimeError):
        llvm_driver.run(lean._replace(text="no IR"))
    assert llvm_driver.run(plain) == in_worker(plain, "cpu") != llvm_driver.run(lean)


def test_a_worker_that_fails_names_the_target():
    with pytest.raises(HlowError, match="cannot make code for mychip: LLVM IR parsing error"):
        in_worker(native.request("no IR", cpu.host(), "object"), "mychip")


def test_a_worker_imports_nothing_of_hlow():
    script = "import runpy, sys; runpy.run_path(sys.argv[1]); assert 'hlow' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, llvm_driver.__file__], check=True)
