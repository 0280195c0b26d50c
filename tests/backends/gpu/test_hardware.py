"""What needs a real NVIDIA GPU: torch's tensors on it, and a C library on its driver."""

import re
from pathlib import Path

import numpy as np
import pytest
from support import gpu_programs as programs
from support.gpu_libraries import link_program, write_library
from support.gpu_programs import normal
from support.gpu_targets import HARDWARE, IS_NVIDIA

import hlow
from hlow.backends import registry

pytestmark = pytest.mark.skipif(not IS_NVIDIA, reason="needs HLOW_TEST_GPU=cuda")


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this torch has no CUDA")
    return torch


@pytest.mark.parametrize(("type", "name"), [("f32", "float32"), ("bf16", "bfloat16"), ("s64", "int64")])
def test_dlpack_shares_memory_with_torch_both_ways(torch, type, name):
    text = programs.module(f"x = {type}[1000] parameter(0) ROOT y = {type}[1000] multiply(x, x)")
    square = hlow.compile(text, HARDWARE)
    whole = (torch.arange(1001, device="cuda") % 13).to(getattr(torch, name))
    for x in (whole[:1000], whole[1:]):  # The second is not aligned.
        result = square(x)
        lent = torch.from_dlpack(result)
        assert lent.is_cuda and lent.data_ptr() == result.address
        del result
        square(x + 1)  # This would take the result's memory, were it not still lent.
        torch.testing.assert_close(lent, x * x, rtol=0, atol=0)


def test_a_call_waits_for_the_work_that_torch_has_queued(torch):
    square, x = hlow.compile(programs.SQUARE, HARDWARE), torch.zeros(1000, device="cuda")
    square(x)
    torch.cuda._sleep(10**8)  # cycles, on the device
    x.fill_(3)
    np.testing.assert_array_equal(square(x), 9)


@pytest.fixture
def link(tmp_path):
    registry.find(HARDWARE).open_device()
    # The linker need not know where the driver is, but this process has now loaded it.
    driver = re.search(r"/\S*/libcuda\.so\S*", Path("/proc/self/maps").read_text())[0]

    def link(text, suffix):
        library = tmp_path / f"model{suffix}"
        write_library(tmp_path, text, "--target", HARDWARE, "-o", str(library))
        return link_program(library, "cuda", driver)

    return link


def test_a_library_with_constants_and_a_workspace(link):
    x = normal(8, 8)
    np.testing.assert_allclose(link(programs.LAYERS, ".a")(x), programs.layers(x).ravel(), atol=1e-5)


def test_a_library_with_a_cooperative_kernel(link):
    x = (np.arange(programs.TOTAL_SIZE) % 7).astype(np.float32)
    assert link(programs.TOTAL, ".o")(x) == [x.sum(dtype=np.float64)]


def test_a_library_with_a_loop(link):
    run, x = link(programs.loop("parameter(1)"), ".so"), normal(2048)
    for trips in (0, 3, 4):
        np.testing.assert_array_equal(run(x, np.int32(trips)), programs.looped(x, trips))
