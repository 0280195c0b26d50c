"""What makes grid kernels quick, as far as it shows without a device: few launches, wide loads, no spills."""

import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.grid_devices import launches, lowered

import hlow
from hlow.backends import registry
from hlow.backends.gpu.cuda import toolkit
from hlow.backends.interface import Options
from hlow.compiler import pipeline
from hlow.kernel.render import llvm_gpu
from hlow.schedule.simt.support import supports
from hlow.target.gpu import amd, nvidia, opencl

H100 = nvidia("sm_90")


def layer_norm(x, scale):
    centred = x - x.mean(-1, keepdims=True)
    return centred * lax.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-5) * scale


def convolution(x, w, bias):
    return jnp.maximum(
        lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC")) + bias, 0
    )


ONE_KERNEL = {
    "softmax": (jax.nn.softmax, (4096, 4096)),
    "layer norm": (layer_norm, (4096, 1024), (1024,)),
    "dense layer": (lambda x, w, b: jnp.tanh((x * 2) @ w.T + b), (2048, 512), (2048, 512), (2048,)),
    "convolution": (convolution, (16, 56, 56, 64), (3, 3, 64, 64), (64,)),
    "transpose": (lambda x, y: x.T + y, (1024, 2048), (2048, 1024)),
}


@pytest.mark.parametrize("gpu", [H100, amd("gfx942"), opencl()], ids=lambda gpu: gpu.kind)
@pytest.mark.parametrize("name", ONE_KERNEL)
def test_one_kernel_fills_the_device(name, gpu):
    (launch,) = launches(*ONE_KERNEL[name], gpu=gpu)
    assert launch.blocks >= gpu.multiprocessors and 0 < launch.shared_bytes <= gpu.shared_bytes


def test_a_whole_mean_is_one_cooperative_kernel_or_two_plain_ones():
    (together,) = launches(jnp.mean, (1 << 22,), gpu=H100)
    assert together.cooperative and together.blocks >= H100.multiprocessors
    assert [launch.cooperative for launch in launches(jnp.mean, (1 << 22,), gpu=opencl())] == [False] * 2


def test_a_map_moves_whole_vectors_with_no_division():
    code = llvm_gpu.render(launches(lambda x, y: x * y, (300, 7, 500), (300, 7, 500), gpu=H100), H100)
    assert re.findall(r"(?:load|store) (\S+ x \w+>|\w+)", code) == ["<4 x float>"] * 3
    assert "udiv" not in code


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
@pytest.mark.parametrize("name", ["dense layer", "convolution"])
def test_narrow_products_use_tensor_cores_from_sm_80(name, dtype):
    for chip, expected in ("sm_75", False), ("sm_80", True):
        gpu = nvidia(chip)
        assert (
            "nvvm.mma" in llvm_gpu.render(launches(*ONE_KERNEL[name], gpu=gpu, dtype=dtype), gpu)
        ) == expected


def test_offsets_beyond_32_bits_are_computed_in_64():
    code = llvm_gpu.render(launches(jnp.negative, (1 << 33,), gpu=H100), H100)
    assert re.search(r"mul i64 \S+, 1024", code) and "mul i32" not in code


@pytest.mark.parametrize("chip", ["sm_80", "sm_90"])
def test_large_kernels_do_not_spill(chip):
    def function(x, w):
        wide = x.astype(np.float32)
        return x @ w, wide @ wide.T, jax.nn.softmax(wide), wide.sum(0)

    stages = {}
    square = jax.ShapeDtypeStruct((4096, 4096), jnp.bfloat16)
    options = Options(observe=lambda stage, make: stage == "asm" and stages.update(asm=str(make())))
    pipeline.build(lowered(function, square, square), registry.find(f"cuda:{chip}"), options)
    spills = re.findall(r"(\d+) bytes spill stores", toolkit.assemble(stages["asm"], chip)[1])
    assert len(spills) >= 4 and set(spills) == {"0"}


def test_a_factor_that_others_read_too_stays_narrow():
    def function(x, w):
        y = jnp.exp(x)
        return y @ w, y.astype(np.float32).max(0)

    found = launches(function, (512, 512), (512, 512), gpu=H100, dtype=jnp.bfloat16)
    assert "nvvm.mma" in llvm_gpu.render(found, H100)


@pytest.mark.parametrize(
    "function", [jnp.sin, jnp.tan, jnp.exp, jnp.log1p, lambda x: x**x, lax.erf, jnp.cbrt]
)
def test_what_a_device_without_f64_is_given_has_none(function):
    gpu = replace(H100, has_f64=False)
    module = hlow.parse(lowered(function, np.ones(4, np.float32)))
    is_supported = all(supports(node, gpu) for node in module.entry.nodes)
    assert is_supported == ("double" not in llvm_gpu.render(launches(function, (4,), gpu=gpu), gpu))
