import pytest

from hlow.errors import HlowError
from hlow.kernel.builder import Builder
from hlow.kernel.ir import F32, I64, POINTER, VOID, Unit
from hlow.kernel.printer import Listing
from hlow.kernel.verifier import verify
from hlow.target import cpu


def doubling():
    b = Builder(Unit(cpu.host()), "double", [POINTER, I64])
    data, count = b.parameters
    with b.loop(0, count, 4) as index:
        x = b.load(F32.times(4), data, index)
        b.op("sqrt", x)
        with b.if_(index > 3):
            b.store(x * 2.0, data, index)
    return b, x


def test_the_text_has_what_is_needed():
    b, _ = doubling()
    verify([b.function])
    assert str(Listing([b.function])).splitlines() == [
        "function @double_1(arg0: ptr, arg1: i64):",
        "  for n2 in range(0, arg1, 4):",
        "    v3: ptr = offset f32 arg0, n2",
        "    v4: f32x4 = load v3",
        "    v5: i1 = compare gt n2, 3",
        "    if v5:",
        "      v6: f32x4 = mul v4, 2",
        "      store v3, v6",
    ]


@pytest.mark.parametrize(
    "spoil, message",
    [
        (lambda b, x: b.store(x, b.parameters[0]), "store uses a load that is not defined there"),
        (lambda b, x: b.effect("add", F32, b.parameters[1], b.parameters[1]), "add cannot give f32 from i64"),
        (lambda b, x: b.effect("store", VOID, b.parameters[1], b.parameters[1]), "store cannot"),
        (lambda b, x: b.leave_if(b.parameters[1] > 0), "outside any loop"),
        (lambda b, x: b.effect("return", VOID, b.parameters[1]), "return cannot"),
    ],
)
def test_the_verifier_names_the_offender(spoil, message):
    b, x = doubling()
    spoil(b, x)
    with pytest.raises(HlowError, match=f"double_1: .*{message}"):
        verify([b.function])
