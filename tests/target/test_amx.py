"""When AMX is chosen, how a process comes by it, and that its model refuses what a chip would."""

import ctypes
import re
from pathlib import Path
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import amx
from support.decisions import SAPPHIRE_RAPIDS, ZEN_5, Decisions, array
from support.shipping_tools import tool

import hlow
from hlow.backends.cpu.standalone.library import library_files
from hlow.backends.interface import Export, Options
from hlow.kernel.render import llvm
from hlow.nests.ir import Load
from hlow.passes.pipeline import run_passes
from hlow.schedule.simd.register_tiles import Reading
from hlow.target import amx_state, cpu
from hlow.toolchain import native

on_x86_linux = pytest.mark.skipif(
    not re.match("x86_64.*linux", cpu.host().triple), reason="needs x86-64 Linux"
)

PRODUCT = """ENTRY e {
  x = s8[64,64] parameter(0)
  ROOT y = s32[64,64] dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={0}
}"""


def dot(x, w):
    return jnp.matmul(x, w, preferred_element_type=np.int32 if x.dtype.kind in "iu" else np.float32)


def matmuls(function, *arguments, machine=SAPPHIRE_RAPIDS):
    return [x for x in Decisions(function, *arguments, machine=machine).strategies if hasattr(x, "matmul")]


@pytest.mark.parametrize(
    "dtype, rows, depth, columns, instruction",
    [
        (jnp.bfloat16, 128, 768, 768, "tdpbf16ps"),
        (np.int8, 16, 64, 64, "tdpbssd"),
        (np.uint8, 128, 768, 768, "tdpbuud"),
        (np.float16, 128, 768, 768, "multiply-add"),
        (np.int8, 4, 768, 768, "vpdpbusd"),
        (np.int8, 768, 768, 8, "vpdpbusd"),
        (np.int8, 768, 16, 768, "vpdpbusd"),
        (jnp.bfloat16, 16, 16, 16, "multiply-add"),
    ],
)
def test_thin_and_small_products_keep_the_vectors(dtype, rows, depth, columns, instruction):
    (chosen,) = matmuls(dot, array(rows, depth, dtype=dtype), array(depth, columns, dtype=dtype))
    assert chosen.matmul.unit.instruction == instruction


@pytest.mark.parametrize("rows", [16, 128])
def test_a_layer_copies_neither_factor_and_keeps_its_panel_in_the_first_cache(rows):
    w = np.random.default_rng(0).normal(size=(192, 768)).astype(jnp.bfloat16)
    (chosen,) = matmuls(lambda x: dot(x, w.T), array(rows, 768, dtype=jnp.bfloat16))
    assert chosen.left.reading is chosen.right.reading is Reading.IN_PLACE
    assert (chosen.right.depth_step, chosen.depth_blocks, chosen.words) == (32, (192,), 16)


@pytest.mark.parametrize(
    "machine, dtype, instruction",
    [
        (SAPPHIRE_RAPIDS, jnp.bfloat16, "tdpbf16ps"),
        (SAPPHIRE_RAPIDS, np.uint8, "tdpbusd"),
        (ZEN_5, jnp.bfloat16, "vdpbf16ps"),
        (ZEN_5, np.uint8, "vpdpbusd"),
    ],
)
def test_a_convolution_reads_its_image_in_place_and_requantises_by_tiles(machine, dtype, instruction):
    w = (
        np.random.default_rng(0)
        .integers(-9, 9, (3, 3, 64, 64))
        .astype(np.int8 if dtype is np.uint8 else dtype)
    )

    def layer(x, scales):
        wide = [jnp.astype(each, np.int32 if dtype is np.uint8 else np.float32) for each in (x, w)]
        y = lax.conv_general_dilated(*wide, (1, 1), "VALID", None, None, ("NHWC", "HWIO", "NHWC"))
        return jnp.clip(jnp.round(y * scales), -128, 127).astype(np.int8)

    decisions = Decisions(layer, array(4, 30, 30, 64, dtype=dtype), array(64), machine=machine)
    (_,), (chosen, epilogue) = decisions.runs, decisions.strategies
    assert chosen.matmul.unit.instruction == instruction and epilogue.lanes == 16
    assert chosen.left.reading is chosen.right.reading is Reading.IN_PLACE
    assert machine is ZEN_5 or chosen.strips.height == 14


@pytest.mark.parametrize("machine", [SAPPHIRE_RAPIDS, ZEN_5], ids=["amx", "vectors"])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, np.int8])
def test_a_right_factor_is_packed_in_whole_vectors(machine, dtype):
    x = array(256, 256, dtype=dtype)
    (chosen,) = matmuls(dot, x, x, machine=machine)
    assert chosen.right.copy.loops.lanes == 16


@pytest.mark.parametrize("machine", [SAPPHIRE_RAPIDS, ZEN_5], ids=["amx", "vectors"])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.int8, np.float32])
def test_weights_whose_columns_leave_a_narrow_panel_are_still_stored_in_words(machine, dtype):
    w = np.random.default_rng(0).integers(-9, 9, (1000, 256)).astype(dtype)
    (chosen,) = matmuls(lambda x: dot(x, w.T), array(128, 256, dtype=dtype), machine=machine)
    assert isinstance(chosen.matmul.right, Load)
    assert (chosen.right.column_step, chosen.right.depth_step) == (1, 1000)


def test_llvm_keeps_the_order_of_the_tile_instructions():
    x = array(256, 256, dtype=jnp.bfloat16)
    functions = list(Decisions(dot, x, x, machine=SAPPHIRE_RAPIDS)._lowered.functions)
    assembly = native.to_assembly(llvm.render(functions, SAPPHIRE_RAPIDS), SAPPHIRE_RAPIDS)
    found = " ".join(re.findall(r"^\s(tileload|tdp|tilestore|tilerelease|ldtilecfg)", assembly, re.MULTILINE))
    assert "tileload tileload tdp tileload tdp tileload tdp tdp" in found
    assert [found.count(name) for name in ("tdp", "tilestore", "ldtilecfg", "tilerelease")] == [4, 4, 1, 1]


@on_x86_linux
@pytest.mark.parametrize("is_granted", [False, True])
def test_the_host_has_amx_only_if_the_system_grants_it(is_granted):
    features = dict.fromkeys(SAPPHIRE_RAPIDS.features, True)
    with (
        mock.patch.object(cpu.llvm, "get_host_cpu_features", return_value=features),
        mock.patch.object(amx_state, "request", return_value=is_granted),
    ):
        host = cpu.host.__wrapped__()
    x = array(64, 64, dtype=np.int8)
    (chosen,) = matmuls(dot, x, x, machine=host)
    assert chosen.matmul.unit.instruction == ("tdpbssd" if is_granted else "vpdpbusd")
    if not is_granted:
        with mock.patch.object(cpu, "host", lambda: host), pytest.raises(hlow.HlowError, match="lacks amx"):
            cpu.named.__wrapped__("sapphirerapids")


@on_x86_linux
@pytest.mark.parametrize("freestanding", [False, True])
def test_a_library_asks_for_amx_and_fails_clearly_without_it(freestanding, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    machine = amx.with_amx(cpu.host())
    request = Export(name="m", suffix=".o", freestanding=freestanding)
    for suffix, content in library_files(
        run_passes(hlow.parse(PRODUCT), machine), machine, Options(), request
    ).items():
        Path(f"m{suffix}").write_bytes(content)
    Path("main.c").write_text("""
        #include <stdio.h>
        #include <string.h>
        #include "m.h"
        static char workspace[M_WORKSPACE_BYTES(1)];
        static int8_t x[64 * 64];
        static int32_t y[64 * 64];
        int main(void) {
            memset(x, 2, sizeof x);
            for (int call = 0; call < 2; call++) {
                int status = m_run(x, y, workspace, 1);
                printf("%s %d,", status == M_NO_AMX ? "refused" : status ? "failed" : "ran", y[4095]);
            }
        }""")
    tool("cc", "main.c", "m.o", "-lm", "-lpthread", "-o", "main")
    assert tool("./main").decode() == ("ran 256," if cpu.host().has("amx-tile") else "refused 0,") * 2


def configuration(*shapes, palette=1):
    """Of each tile's rows and bytes in a row."""
    data = np.zeros(64, np.uint8)
    data[0] = palette
    data[48 : 48 + len(shapes)], data[16 : 16 + 2 * len(shapes) : 2] = zip(*shapes)
    return data.tobytes()


@pytest.mark.parametrize(
    "shapes, tiles, fault",
    [
        (configuration((1, 4), palette=2), (0, 1, 2), "#GP: no such palette"),
        (configuration((17, 64)), (0, 1, 2), "#GP: a tile is too large"),
        (configuration((0, 64)), (0, 1, 2), "#GP: a tile has rows or columns"),
        (configuration((1, 4), palette=0), (0, 1, 2), "#UD: the tiles are not configured"),
        (configuration((1, 4), (1, 4)), (0, 1, 2), "#UD: the tile is not configured"),
        (configuration((1, 4), (1, 4)), (0, 1, 1), "#UD: a product names one tile twice"),
        (configuration((1, 4), (1, 8), (1, 4)), (0, 1, 2), "#UD: the shapes"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_the_model_faults(shapes, tiles, fault):
    model = amx.model()
    model.amx_ldtilecfg(shapes)
    model.amx_tdpbssd(*tiles)
    model.amx_tilerelease()
    assert amx.take_fault().startswith(fault)


@pytest.mark.parametrize(
    "left, right, expected",
    [
        ([2.0**-127, 0, 0, 0], [2.0**100, 0, 0, 0], 0),  # a subnormal factor
        ([2.0**-100, 0, 0, 0], [2.0**-27, 0, 0, 0], 0),  # a subnormal sum
        ([2.0**24, 1, -(2.0**24), 1], [1, 1, 1, 1], 2),  # The halves of words are summed apart,
        ([2.0**24, 0, 3, 0], [1, 1, 1, 1], 2**24 + 4),  # and ties go to even.
    ],
)
def test_the_model_rounds_and_flushes(left, right, expected):
    model, total = amx.model(), np.ones(1, np.float32)
    model.amx_ldtilecfg(configuration((1, 4), (1, 8), (2, 4)))
    for tile, values in (1, left), (2, right):
        model.amx_tileloadd64(tile, np.array(values, jnp.bfloat16).tobytes(), ctypes.c_int64(4))
    model.amx_tdpbf16ps(0, 1, 2)
    model.amx_tilestored64(0, ctypes.c_void_p(total.ctypes.data), ctypes.c_int64(4))
    model.amx_tilerelease()
    assert total[0] == expected and amx.take_fault() is None


@pytest.mark.parametrize("chip", ["znver4", "sapphirerapids"])
def test_a_named_chip_with_units_runs_where_the_host_has_them(chip):
    if not cpu.X86_CHIPS[chip] <= cpu.host().features:
        pytest.skip(f"needs the x86 chip {chip}")
    x = np.random.default_rng(0).integers(-128, 128, (64, 64), np.int8)
    np.testing.assert_array_equal(hlow.compile(PRODUCT, f"cpu:{chip}")(x), x.astype(int) @ x.astype(int))
