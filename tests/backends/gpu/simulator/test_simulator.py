"""Kernels written by hand in kernel IR, rendered for NVIDIA and AMD, and run on the simulator."""

import ml_dtypes
import numpy as np
import pytest

from hlow import HlowError
from hlow.backends.gpu.device import Entry
from hlow.backends.gpu.simulator.device import Simulator
from hlow.backends.gpu.simulator.program import SimulatedModule
from hlow.kernel.grid import Grid
from hlow.kernel.ir import F32, I16, I32, Unit
from hlow.kernel.render.llvm_gpu import render
from hlow.target.gpu import amd, nvidia

H100 = nvidia("sm_90")
each_gpu = pytest.mark.parametrize("gpu", [H100, amd("gfx942"), amd("gfx1100")], ids=lambda gpu: gpu.chip)
each_vendor = pytest.mark.parametrize("gpu", [H100, amd("gfx942")], ids=lambda gpu: gpu.chip)
each_mode = pytest.mark.parametrize("checked", [False, True])


def grid(gpu, threads, buffers):
    b = Grid(Unit(gpu), "planted", threads)
    return b, *(b.buffer(n) for n in range(buffers))


def run(b, blocks, *arrays, checked=True, cooperative=None):
    """The arrays, after the kernel has run on them."""
    launch = b.finish(blocks)
    cooperates = launch.cooperative if cooperative is None else cooperative
    entry = Entry(launch.function.name, blocks, launch.threads, cooperates)
    device = Simulator(b.gpu, checked)
    (kernel,) = device.load(render([launch], b.gpu).encode(), [entry])
    copies = [np.array(x) for x in (*arrays, *[np.zeros(1, np.int32)] * launch.cooperative)]
    addresses = [device.allocate(x.nbytes) for x in copies]
    for x, address in zip(copies, addresses):
        device.write(address, x.reshape(-1).view(np.uint8))
    device.launch(kernel, entry, addresses)
    for x, address in zip(copies, addresses):
        device.read(address, x.reshape(-1).view(np.uint8))
    return copies[: len(arrays)]


def reverse_blocks(gpu, barrier):
    b, x = grid(gpu, 128, 1)
    tile, at = b.shared(I32, 128), b.block_id * 128 + b.thread_id
    b.store(b.load(I32, x, at), tile, b.thread_id)
    if barrier:
        b.barrier()
    b.store(b.load(I32, tile, 127 - b.thread_id), x, at)
    return b


NUMBERS = np.arange(384, dtype=np.int32).reshape(3, 128)


@each_gpu
@each_mode
def test_barrier(gpu, checked):
    (got,) = run(reverse_blocks(gpu, barrier=True), 3, NUMBERS, checked=checked)
    np.testing.assert_array_equal(got, NUMBERS[:, ::-1])


@each_gpu
@each_mode
def test_shuffles_span_a_warp(gpu, checked):
    b, x = grid(gpu, 128, 1)
    at, lane = b.block_id * 128 + b.thread_id, b.thread_id & gpu.warp - 1
    total = b.load(I32, x, at)
    for bit in range(gpu.warp.bit_length() - 1):
        total += b.warp_shuffle(total, lane ^ 1 << bit)
    b.store(total, x, at)
    (got,) = run(b, 3, NUMBERS, checked=checked)
    np.testing.assert_array_equal(got.ravel(), NUMBERS.reshape(-1, gpu.warp).sum(1).repeat(gpu.warp))


@each_vendor
@each_mode
def test_atomics_do_not_race_each_other(gpu, checked):
    b, counts = grid(gpu, 64, 1)
    b.atomic("add", b.offset(counts, b.thread_id & 3, I32), b.block_id)
    b.compare_exchange(b.offset(counts, 4, I32), b.constant(0, I32), b.constant(7, I32))
    (got,) = run(b, 5, np.zeros(5, np.int32), checked=checked)
    assert got.tolist() == [160] * 4 + [7]


def rotate_blocks(gpu, second_barrier=True):
    """Each block takes its neighbour's number, three times, and sums what it has held in shared memory."""
    b, x, sums = grid(gpu, 64, 2)
    held, at = b.shared(I32, 64), b.block_id * 64 + b.thread_id
    b.store(b.constant(0, I32), held, b.thread_id)
    with b.loop(0, 3):
        next_block = b.op("urem", b.block_id + 1, b.block_count)
        taken = b.load(I32, x, next_block * 64 + b.thread_id)
        b.store(b.load(I32, held, b.thread_id) + taken, held, b.thread_id)
        b.grid_barrier()
        b.store(taken, x, at)
        if second_barrier:
            b.grid_barrier()
    b.store(b.load(I32, held, b.thread_id), sums, at)
    return b


@each_vendor
@each_mode
def test_grid_barrier(gpu, checked):
    x = NUMBERS.reshape(6, 64)
    got, sums = run(rotate_blocks(gpu), 6, x, x, checked=checked)
    np.testing.assert_array_equal(got, np.roll(x, -3, 0))
    np.testing.assert_array_equal(sums, sum(np.roll(x, -n, 0) for n in (1, 2, 3)))


@pytest.mark.parametrize(("element", "dtype"), [("f16", np.float16), ("bf16", ml_dtypes.bfloat16)])
@each_mode
def test_tensor_cores_multiply_what_ldmatrix_loads(element, dtype, checked):
    b, left, right, out = grid(H100, 32, 3)
    tiles, lane = [b.shared(I16, 256) for _ in range(2)], b.thread_id
    for source, tile in zip((left, right), tiles):
        b.store(b.load(I16.times(8), source, lane * 8), tile, lane * 8)
    b.barrier()
    row = (lane & 15) * 16 + (lane >> 4) * 8
    xs, ys = (b.load_matrices(b.offset(tile, row, I16), flip) for tile, flip in zip(tiles, (False, True)))
    for half in range(2):
        sums = b.mma(element, xs, ys[2 * half : 2 * half + 2], [b.constant(1, F32)] * 4)
        for i, total in enumerate(sums):
            b.store(total, out, ((lane >> 2) + i // 2 * 8) * 16 + half * 8 + (lane & 3) * 2 + i % 2)
    x, y = np.random.default_rng(0).integers(-9, 9, (2, 16, 16))
    *_, got = run(b, 1, x.astype(dtype), y.astype(dtype), np.zeros((16, 16), np.float32), checked=checked)
    np.testing.assert_array_equal(got, x @ y + 1)


@pytest.mark.parametrize(
    ("mode", "clamp", "want"),
    [
        ("up", 0, lambda lane: lane - 3 if lane >= 3 else lane),
        ("down", 31, lambda lane: lane + 3 if lane < 29 else lane),
        ("bfly", 31, lambda lane: lane ^ 3),
        ("idx", 24 << 8 | 31, lambda lane: lane // 8 * 8 + 3),
    ],
)
def test_modes_of_shfl(mode, clamp, want):
    ir = f"""
        define ptx_kernel void @shuffle(ptr addrspace(1) noalias align 16 captures(none) %out, i32 %by) #0 {{
          %lane = call i32 @llvm.nvvm.read.ptx.sreg.laneid()
          %x = tail call i32 @llvm.nvvm.shfl.sync.{mode}.i32(i32 -1, i32 %lane, i32 %by, i32 {clamp})
          %at = getelementptr i32, ptr addrspace(1) %out, i32 %lane
          %generic = addrspacecast ptr addrspace(1) %at to ptr
          store i32 %x, ptr %generic, align 4
          ret void
        }}
        declare noundef range(i32 0, 32) i32 @llvm.nvvm.read.ptx.sreg.laneid()
        declare i32 @llvm.nvvm.shfl.sync.{mode}.i32(i32, i32, i32, i32)
        attributes #0 = {{ "target-cpu"="sm_90" }}
    """
    out = np.zeros(32, np.int32)
    SimulatedModule(ir, warp=32).launch("shuffle", 1, 32, [out.ctypes.data, 3])
    assert out.tolist() == [want(lane) for lane in range(32)]


def test_unknown_intrinsic_is_refused():
    with pytest.raises(HlowError, match="cannot run llvm.nvvm.read.ptx.sreg.smid"):
        SimulatedModule("declare i32 @llvm.nvvm.read.ptx.sreg.smid()", warp=32)


def test_unwritten_shared_memory_is_nan():
    b, x = grid(H100, 32, 1)
    tile = b.shared(F32, 32)
    b.barrier()
    b.store(b.load(F32, tile, b.thread_id), x, b.thread_id)
    assert np.isnan(run(b, 1, np.zeros(32, np.float32), checked=False)[0]).all()


# Planted faults


@each_vendor
def test_missing_barrier(gpu):
    with pytest.raises(
        HlowError, match=r"kernel planted_1: race: thread 64 .* shared memory.*thread 63 read"
    ):
        run(reverse_blocks(gpu, barrier=False), 3, NUMBERS)


@each_vendor
def test_missing_barrier_before_a_tile_is_reused(gpu):
    b, x = grid(gpu, 128, 1)
    tile = b.shared(I32, 128)
    with b.loop(0, 2):
        b.store(b.load(I32, x, b.thread_id), tile, b.thread_id)
        b.barrier()
        b.store(b.load(I32, tile, 127 - b.thread_id), x, b.thread_id)
    with pytest.raises(HlowError, match="race: .* shared memory"):
        run(b, 1, NUMBERS)


@each_vendor
def test_missing_grid_barrier(gpu):
    with pytest.raises(HlowError, match="race: .* global memory.*another block"):
        run(rotate_blocks(gpu, second_barrier=False), 6, NUMBERS, NUMBERS)


def test_blocks_that_write_one_place():
    b, x = grid(H100, 32, 1)
    b.store(b.block_id, x, b.thread_id)
    with pytest.raises(
        HlowError, match="thread 0 of block 1 writes 4 bytes at offset 0 of argument 0.*another block"
    ):
        run(b, 2, NUMBERS)


def test_equal_writes_are_no_race():
    b, x = grid(H100, 32, 1)
    b.store(b.constant(5, I32), x)
    assert run(b, 2, NUMBERS)[0][0, 0] == 5


def test_plain_read_beside_atomics():
    b, x = grid(H100, 32, 1)
    b.atomic("add", x, b.load(I32, x))
    with pytest.raises(HlowError, match="race: thread 1 of block 0 reads .* thread 0 wrote"):
        run(b, 1, NUMBERS)


@each_vendor
def test_barrier_that_some_threads_skip(gpu):
    b, _ = grid(gpu, 128, 1)
    with b.if_(b.thread_id < 64):
        b.barrier()
    with pytest.raises(HlowError, match="divergent barrier: thread 0 of block 0 .* thread 64 has finished"):
        run(b, 1, NUMBERS)


@each_mode
def test_two_barriers_at_once(checked):
    b, _ = grid(H100, 64, 1)
    with b.if_(b.thread_id < 32):
        b.barrier()
    with b.else_():
        b.barrier()
    with pytest.raises(HlowError, match=r"divergent barrier: .* thread 32 waits at line \d+\n.*barrier\.cta"):
        run(b, 1, NUMBERS, checked=checked)


def test_shuffle_that_some_lanes_skip():
    b, x = grid(H100, 32, 1)
    with b.if_(b.thread_id < 16):
        b.store(b.warp_shuffle(b.thread_id, b.thread_id ^ 16), x, b.thread_id)
    with pytest.raises(HlowError, match="divergent warp instruction"):
        run(b, 1, NUMBERS)


@each_vendor
@pytest.mark.parametrize(("shift", "offset"), [(-1, -4), (1, 1536)])
def test_stray_global_access(gpu, shift, offset):
    b, x = grid(gpu, 128, 1)
    b.store(b.thread_id, x, b.block_id * 128 + b.thread_id + shift)
    with pytest.raises(HlowError, match=rf"stray access: .* offset {offset} of argument 0 \(1536 bytes"):
        run(b, 3, NUMBERS)


def test_stray_shared_access():
    b, x = grid(H100, 64, 1)
    b.store(b.load(I32, b.shared(I32, 60), b.thread_id), x, b.thread_id)
    with pytest.raises(HlowError, match="stray access: thread 60 of block 0 reads .* shared memory"):
        run(b, 1, NUMBERS)


def test_misaligned_vector():
    b, x = grid(H100, 1, 1)
    b.store(b.constant(0, I32.times(4)), x, 2)
    with pytest.raises(HlowError, match="misaligned access: .* 16 bytes at offset 8"):
        run(b, 1, NUMBERS)


def test_grid_barrier_in_an_ordinary_launch():
    with pytest.raises(HlowError, match="deadlock: .* cooperative launch"):
        run(rotate_blocks(H100), 2, NUMBERS, NUMBERS, cooperative=False)
