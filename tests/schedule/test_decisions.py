"""What is fused, packed, vectorised and done in place. Values stay right when any of these stops."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.decisions import AVX2, AVX512, DESCRIBED, MANY_CORES, ZEN_5, Decisions, array

from hlow.target.widths import launch_width

on_each_cpu = pytest.mark.parametrize("machine", DESCRIBED.values(), ids=DESCRIBED)


def is_parallel(launch):
    return launch_width(AVX512, launch.cycles, launch.tasks) > 1


def layer_norm(x, scale):
    centred = x - x.mean(-1, keepdims=True)
    return centred * lax.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-5) * scale


def attention(q, k, v):
    return jax.nn.softmax(q @ k.swapaxes(-1, -2)) @ v


def convolution(x, w):
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))


def nearest(x, y):
    return ((x[:, None] - y[None]) ** 2).sum(-1).min(1)


ONE_KERNEL = {
    "chain": (lambda x, y: jnp.tanh(x * y + 1) - y, array(1 << 20), array(1 << 20)),
    "softmax": (jax.nn.softmax, array(2048, 1024)),
    "layer norm": (layer_norm, array(4096, 768), array(768)),
    "dense layer": (lambda x, w, b: jnp.tanh(x @ w + b), array(512, 512), array(512, 512), array(512)),
    "attention": (attention, *[array(8, 512, 64)] * 3),
    "padded convolution": (convolution, array(8, 56, 56, 64), array(3, 3, 64, 64)),
    "lookup": (lambda x, i: x[i].sum(1), array(1 << 16, 64), array(4096, 16, dtype=np.uint32)),
    "dequantised": (
        lambda x, w, s: x @ (w * s),
        array(8, 1024),
        array(1024, 1024, dtype=np.int8),
        array(1024),
    ),
}


@on_each_cpu
@pytest.mark.parametrize("name", ONE_KERNEL)
def test_one_kernel_runs_in_parallel_and_stores_nothing_large(name, machine):
    found = Decisions(*ONE_KERNEL[name], machine=machine)
    (launch,) = found.launches
    assert is_parallel(launch) and found.plan.arena_bytes == 0


@on_each_cpu
def test_pairs_of_points_are_never_stored_and_never_gathered(machine):
    found = Decisions(nearest, array(2048, 3), array(2048, 3), machine=machine)
    assert found.plan.arena_bytes <= 2048 * 3 * 4 and "gather" not in found.code


@on_each_cpu
def test_a_costly_factor_is_stored_and_not_computed_for_each_tile(machine):
    found = Decisions(lambda x, w: x @ jnp.exp(w), array(2048, 2048), array(2048, 2048), machine=machine)
    assert len(found.runs) == 2


@pytest.mark.parametrize("machine, width", [(AVX2, 16), (AVX512, 64), (MANY_CORES, 64)])
def test_constant_weights_are_packed_as_wide_as_the_register_tile(machine, width):
    weights = np.arange(512 * 512, dtype=np.float32).reshape(512, 512)
    found = Decisions(lambda x: x @ weights, array(96, 512), machine=machine)
    assert found.constants == [f"f32[{512 // width},512,{width}]"]
    assert found.register_tiles == [(6, width)] and len(found.runs) == 1


def weights_of(dtype, *dims):
    return np.random.default_rng(0).integers(0, 100, dims).astype(dtype)


def narrow_product(x, w):
    return jnp.dot(x, w, preferred_element_type=np.int32 if x.dtype.kind in "iu" else np.float32)


def widened_product(x, w):
    wide = np.int32 if x.dtype.kind in "iu" else np.float32
    return jnp.astype(x, wide) @ jnp.astype(w, wide)


# For 512 by 512 weights: their panels, and whether the machine's unit takes them as they are.
NARROW_PANELS = [
    (ZEN_5, jnp.bfloat16, "bf16[8,256,64,2]", True),
    (ZEN_5, np.int8, "s8[8,128,64,4]", True),
    (ZEN_5, np.int16, "s16[8,256,64,2]", True),
    (ZEN_5, np.float16, "f16[8,512,64]", False),
    (AVX512, jnp.bfloat16, "bf16[8,512,64]", False),
    (AVX512, np.int8, "s8[8,256,64,2]", False),
    (AVX512, np.int16, "s16[8,256,64,2]", True),
    (AVX2, jnp.bfloat16, "bf16[32,512,16]", False),
    (AVX2, np.int8, "s8[32,256,16,2]", False),
    (AVX2, np.int16, "s16[32,256,16,2]", True),
    (AVX2, np.float16, "f16[32,512,16]", False),
]


@pytest.mark.parametrize("product", [narrow_product, widened_product])
@pytest.mark.parametrize("machine, dtype, panels, is_taken", NARROW_PANELS)
def test_narrow_constant_weights_are_packed_at_compile_time(machine, dtype, panels, is_taken, product):
    weights = weights_of(dtype, 512, 512)
    found = Decisions(lambda x: product(x, weights), array(96, 512, dtype=dtype), machine=machine)
    assert found.constants == [panels] and len(found.runs) == 1 and found.register_tiles
    assert found.packs_right_factor is not is_taken


@pytest.mark.parametrize("machine, dtype, panels, is_taken", NARROW_PANELS)
def test_the_narrow_weights_of_a_loop_are_packed_before_it(machine, dtype, panels, is_taken):
    def steps(x, w):
        return lax.fori_loop(0, 100, lambda _, h: widened_product(h, w).astype(dtype), x)

    found = Decisions(steps, array(32, 512, dtype=dtype), array(512, 512, dtype=dtype), machine=machine)
    assert str(found.runs[0].node.shape) == panels and found.packs_right_factor is not is_taken


@pytest.mark.parametrize(
    "machine, dtype, panels, is_taken",
    [
        (ZEN_5, jnp.bfloat16, "bf16[2,3,3,32,64,2]", True),
        (ZEN_5, np.int8, "s8[2,3,3,16,64,4]", True),
        (AVX512, jnp.bfloat16, "bf16[2,3,3,64,64]", False),
        (AVX2, np.int8, "s8[8,3,3,32,16,2]", False),
    ],
)
def test_narrow_constant_filters_are_packed_at_compile_time(machine, dtype, panels, is_taken):
    def layer(x):
        wide = np.int32 if dtype is np.int8 else np.float32
        return convolution(x.astype(wide), jnp.astype(weights_of(dtype, 3, 3, 64, 128), wide))

    found = Decisions(layer, array(2, 28, 28, 64, dtype=dtype), machine=machine)
    assert found.constants == [panels] and found.packs_right_factor is not is_taken


def test_a_single_panel_is_still_packed_into_words():
    weights = weights_of(np.int8, 64, 32)
    found = Decisions(lambda x: narrow_product(x, weights), array(96, 64, dtype=np.int8), machine=ZEN_5)
    assert found.constants == ["s8[1,16,32,4]"] and not found.packs_right_factor


@pytest.mark.parametrize("machine, panels", [(ZEN_5, "s8[8,256,64,2]"), (AVX2, "s8[32,512,16]")])
def test_int8_weights_of_a_bf16_product_stay_int8(machine, panels):
    weights = weights_of(np.int8, 512, 512)
    x = array(96, 512, dtype=jnp.bfloat16)
    found = Decisions(lambda x: x @ jnp.astype(weights, x.dtype), x, machine=machine)
    assert found.constants == [panels] and len(found.runs) == 1


def test_a_few_weights_that_no_unit_takes_are_widened_once():
    weights = weights_of(jnp.bfloat16, 64, 32)
    found = Decisions(lambda x: x @ weights, array(96, 64, dtype=jnp.bfloat16), machine=AVX2)
    assert found.constants == ["f32[64,32]"] and not found.packs_right_factor


@on_each_cpu
def test_the_weights_of_a_loop_are_packed_before_it(machine):
    def steps(x, w):
        return lax.fori_loop(0, 100, lambda _, h: jnp.tanh(h @ w), x)

    packing, *_ = Decisions(steps, array(32, 512), array(512, 512), machine=machine).runs
    assert packing.node.dims[1:] == (512, 16 if machine is AVX2 else 64)


@on_each_cpu
def test_a_few_rows_times_a_transposed_matrix_take_no_register_tiles(machine):
    found = Decisions(lambda x, w: x @ w.T, array(4, 2048), array(2048, 2048), machine=machine)
    assert not found.register_tiles and "transpose" not in found.code


@pytest.mark.parametrize(
    "machine, factor, total, instruction",
    [
        (AVX2, np.int8, np.int32, "avx2.pmadd.wd"),
        (AVX512, np.int16, np.int32, "pmaddw.d.512"),
        (ZEN_5, np.int8, np.int32, "vpdpbusd.512"),
        (ZEN_5, jnp.bfloat16, np.float32, "dpbf16ps.512"),
        (AVX512, jnp.bfloat16, np.float32, "muladd"),
    ],
)
def test_narrow_factors_reach_the_machines_instruction(machine, factor, total, instruction):
    def product(x, w):
        return jnp.dot(x, w, preferred_element_type=total)

    found = Decisions(product, *[array(256, 256, dtype=factor)] * 2, machine=machine)
    assert instruction in found.code and found.register_tiles and found.plan.arena_bytes == 0


@on_each_cpu
@pytest.mark.parametrize(
    "function, dims",
    [
        (lambda x: x * 2, (1000, 1000)),
        (lambda x: x.sum(0), (4096, 512)),
        (lambda x: x.sum(1), (4096, 512)),
        (lambda x: jnp.cumsum(x, 1), (256, 4096)),
        (lambda x: x[:, ::-1] * x, (1 << 16, 3)),
        (lambda x: x.T, (1024, 1024)),
    ],
    ids=["map", "columns", "rows", "running", "components", "transpose"],
)
def test_vectors_fill_a_register_and_gather_nothing(function, dims, machine):
    code = Decisions(function, array(*dims), machine=machine).code
    lanes = max(map(int, re.findall(r"f32x(\d+) = load", code)))
    assert lanes >= machine.lanes(4) and "gather" not in code


@pytest.mark.parametrize(
    "function, arguments",
    [(jnp.exp, [array(1 << 22)]), (jnp.matmul, [array(2048, 2048)] * 2), (jnp.sum, [array(1 << 24)])],
)
def test_large_work_has_a_task_for_each_of_64_cores(function, arguments):
    assert Decisions(function, *arguments, machine=MANY_CORES).launches[0].tasks >= 64


@on_each_cpu
def test_small_work_wakes_no_thread(machine):
    assert not any(map(is_parallel, Decisions(jax.nn.softmax, array(8, 32), machine=machine).launches))


@on_each_cpu
@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x * 2 + i,
        lambda x, i: jax.nn.softmax(x),
        lambda x, i: lax.dynamic_update_slice(x, jnp.ones((1, 512)), (i, 0)),
        lambda x, i: x.at[jnp.stack([i, 2 * i])].add(1.0),
        lambda x, i: lax.fori_loop(0, i, lambda n, y: y.at[n].set(y[n] + 1), x),
    ],
    ids=["map", "softmax", "slice", "scatter", "loop"],
)
def test_a_donated_array_is_changed_in_place(function, machine):
    found = Decisions(function, array(512, 512), array(dtype=np.int32), machine=machine, donated=[0])
    assert [buffer.kind for buffer in found.plan.results] == ["argument"]
    assert found.copied_bytes <= 64 and found.plan.arena_bytes <= 4096


@on_each_cpu
def test_a_transpose_never_writes_over_what_it_reads(machine):
    found = Decisions(lambda x: x + x.T, array(512, 512), machine=machine, donated=[0])
    assert found.plan.arena_bytes >= 512 * 512 * 4


@on_each_cpu
def test_the_outputs_of_a_scan_are_not_filled_first(machine):
    def outputs(x):
        return lax.scan(lambda h, row: (h + row, h * row), x[0], x)[1]

    fills = [run for run in Decisions(outputs, array(1000, 512), machine=machine).runs if not run.operands]
    assert [run.node.op.name for run in fills if run.results[0].nbytes > 4096] == ["custom-call"]


@on_each_cpu
def test_a_histogram_is_shared_among_threads(machine):
    found = Decisions(lambda i: jnp.zeros(256).at[i].add(1), array(1 << 22, dtype=np.int32), machine=machine)
    assert any(map(is_parallel, found.launches))
