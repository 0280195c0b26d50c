import math

import numpy as np
import pytest

from hlow import HlowError
from hlow.hlo import build, dtypes, ops
from hlow.hlo.shapes import ArrayShape
from hlow.readers.stablehlo.call_attributes import decode_config


def decode(text):
    return decode_config(
        build.make(ops.CUSTOM_CALL, shape=ArrayShape(dtypes.F32), target="f", backend_config=text)
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", {}),
        ("{}", {}),
        ("{uplo = 76 : ui8, n = -3}", {"uplo": 76, "n": -3}),
        (
            "{a = 1.5e-3 : f32, b = 2 : f64, c = 0xFF800000 : f32}",
            {"a": float(np.float32(1.5e-3)), "b": 2.0, "c": -math.inf},
        ),
        ('{"a b" = "x\\22\\0A}", on = true, flag}', {"a b": 'x"\n}', "on": True, "flag": True}),
        (
            "{a = array<i64: 1, -2>, b = array<i64>, c = [1 : i32, [2]]}",
            {"a": [1, -2], "b": [], "c": [1, [2]]},
        ),
        ("{a = dense<[1, 2]> : tensor<2xi64>, b = dense<5.0> : tensor<f32>}", {"a": [1, 2], "b": 5.0}),
        ("{inner = {type = f32, n = 1}}", {"inner": {"type": "f32", "n": 1}}),
    ],
)
def test_values(text, expected):
    assert decode(text) == expected


@pytest.mark.parametrize(
    "text", ["opaque", "{a = ", "{a = 1} b", "{a = 1x}", "{a = " + "[" * 5000, "{a = dense<1"]
)
def test_malformed_configs_name_the_call(text):
    with pytest.raises(HlowError, match="custom call 'f'"):
        decode(text)
