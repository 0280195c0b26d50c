"""Weights are held once, in memory and in a .hlow file, and large ones are mapped from it."""

import os
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import hlow
from hlow.backends import container
from hlow.compiler import pipeline
from hlow.compiler.executable import program_of
from hlow.hlo import dtypes
from hlow.hlo.rewrite import bind_parameters
from hlow.hlo.weights import snapshot
from hlow.readers.source import Source

WORDS, WIDTH = 512, 256


def model(tokens, type="f32"):
    """Its table is an embedding and the last factor. `tokens` is a number, or None for any."""
    n, header = (tokens, "") if tokens else ("$0", ', symbols={n:1..}, sizes={"n"}')
    products = "lhs_contracting_dims={1}, rhs_contracting_dims={1}"
    return f"""HloModule model{header}
ENTRY e {{
  table = {type}[{WORDS},{WIDTH}] parameter(0)
  layer = {type}[{WIDTH},{WIDTH}] parameter(1)
  tied = {type}[{WORDS},{WIDTH}] parameter(2)
  ids = s32[{n},1] parameter(3)
  x = {type}[{n},{WIDTH}] gather(table, ids), offset_dims={{1}}, collapsed_slice_dims={{0}},
    start_index_map={{0}}, index_vector_dim=1, slice_sizes={{1,{WIDTH}}}
  h = {type}[{n},{WIDTH}] dot(x, layer), {products}
  ROOT y = f32[{n},{WORDS}] dot(h, tied), {products}
}}"""


class Model:
    """Its numbers are small integers, so that every sum is exact."""

    def __init__(self, seed, dtype=np.float32):
        generator = np.random.default_rng(seed)
        self.table, self.layer = (generator.integers(-1, 2, (n, WIDTH)).astype(dtype) for n in (WORDS, WIDTH))
        self.nbytes = self.table.nbytes + self.layer.nbytes

    def source(self, tokens):
        text = model(tokens, dtypes.from_numpy(self.table.dtype).name)
        return Source("hlo", text, "<model>", (self.table, self.layer, self.table.copy()))

    def check(self, executable, tokens):
        ids = (np.arange(tokens, dtype=np.int32) * 37 + 3) % WORDS
        table, layer = self.table.astype(np.float64), self.layer.astype(np.float64)
        np.testing.assert_array_equal(executable(ids[:, None]), table[ids] @ layer.T @ table.T)


def stored_weights(path):
    """The bytes of all large blobs."""
    with open(path, "rb") as file:
        blobs = container.read(file).blobs
    return sum({blob.ctypes.data: blob.size for blob in blobs if blob.size >= 1 << 16}.values())


@pytest.fixture
def mapping(monkeypatch):
    monkeypatch.setattr(container, "MAPPED_FROM_BYTES", 0)


@pytest.mark.parametrize("tokens", [1, 24])
def test_a_file_holds_each_weight_once_and_serves_other_targets(tokens, mapping):
    m = Model(0)
    hlow.compile(m.source(tokens)).save("m.hlow")
    assert Path("m.hlow").stat().st_size < 1.05 * m.nbytes
    for target in None, "reference", "cuda:sm_90+sim":
        m.check(loaded := hlow.load("m.hlow", target), tokens)
        loaded.save("again.hlow")
        assert stored_weights("again.hlow") == m.nbytes
        m.check(hlow.load("again.hlow", "cpu"), tokens)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, np.float16])
def test_one_row_and_many_read_one_layout(dtype):
    m = Model(1, dtype)
    both = hlow.compile({"decode": m.source(1), "prefill": m.source(24)})
    m.check(both.functions["decode"], 1)
    m.check(both.functions["prefill"], 24)
    both.save("m.hlow")
    assert stored_weights("m.hlow") == m.nbytes


def test_functions_share_their_weights_on_a_gpu():
    m = Model(10)
    both = hlow.compile({"decode": m.source(1), "prefill": m.source(8)}, "cuda:sm_90+sim")
    m.check(both.functions["decode"], 1)
    m.check(both.functions["prefill"], 8)
    decode, prefill = (program_of(each).runner._constants for each in both.functions.values())
    assert len({x.address for x in decode} & {x.address for x in prefill}) == 2


def test_one_row_streams_shared_panels_in_register_tiles():
    source = Model(1, np.float16).source(1)._replace(shares_weights=True)
    stages = {}
    options = pipeline.Options(observe=lambda stage, make: stage == "plan" and stages.update(plan=make()))
    pipeline.build(source, pipeline.backend_for("cpu"), options)
    launches = [launch for run in stages["plan"].thunks for launch in run.schedule.launches]
    matmuls = [nest.strategy for launch in launches for nest in launch.nests if nest.nest.is_matmul]
    assert len(matmuls) == 2 and all(each.right.copy is None for each in matmuls)


def test_variants_built_after_loading_read_the_mapped_weights(mapping):
    m = Model(2)
    hlow.compile(m.source(None)).save("m.hlow")
    loaded = hlow.load("m.hlow")
    built = program_of(loaded).runner.variants.built
    assert (saved := len(built))
    for tokens in 1, 5, 600:
        m.check(loaded, tokens)
    loaded.save("m.hlow")  # over the file that it has mapped
    m.check(loaded, 5)
    assert len(built) > saved and stored_weights("m.hlow") == m.nbytes
    m.check(hlow.load("m.hlow"), 600)


def test_a_hit_in_the_cache_still_gives_one_copy(tmp_path, monkeypatch):
    monkeypatch.setenv("HLOW_CACHE_DIR", str(tmp_path / "cache"))
    m = Model(3)
    hlow.compile(m.source(24))
    monkeypatch.setattr(pipeline, "runnable", None)
    m.check(executable := hlow.compile(m.source(24)), 24)
    executable.save("m.hlow")
    assert stored_weights("m.hlow") == m.nbytes


def test_constants_in_a_programs_text_are_stored_once():
    layer, products = Model(4).layer, "lhs_contracting_dims={1}, rhs_contracting_dims={1}"
    text = f"x = f32[24,256] parameter(0)\nw = f32[256,256] constant({layer.tolist()})\n"
    text = text.replace("[[", "{{").replace("], [", "}, {").replace("]]", "}}")
    hlow.compile(text + f"ROOT y = f32[24,256] dot(x, w), {products}").save("m.hlow")
    assert stored_weights("m.hlow") == layer.nbytes


def test_compiling_and_saving_take_one_copy_and_loading_takes_none():
    layers = np.random.default_rng(0).standard_normal((8, 1024, 1024), np.float32) / 32
    lines = [f"w{n} = f32[1024,1024] parameter({n})" for n in range(8)] + ["x0 = f32[16,1024] parameter(8)"]
    products = "lhs_contracting_dims={1}, rhs_contracting_dims={0}"
    lines += [f"x{n + 1} = f32[16,1024] dot(x{n}, w{n}), {products}" for n in range(8)]
    x, text = layers[0, :16].copy(), "\n".join(lines)
    expected = np.linalg.multi_dot([x, *layers])
    hlow.compile(text).save("imports.hlow")
    tracemalloc.start()
    try:
        executable = hlow.compile(Source("hlo", text, "<model>", tuple(map(snapshot, layers))))
        layers[3] = 0
        executable.save("m.hlow")
        _, saving = tracemalloc.get_traced_memory()
        tracemalloc.clear_traces()
        loaded = hlow.load("m.hlow")
        _, loading = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert saving < 1.3 * layers.nbytes and loading < 0.1 * layers.nbytes
    for each in executable, loaded, hlow.load("m.hlow", "reference"):
        np.testing.assert_allclose(each(x), expected, atol=1e-6)


def test_constants_keep_every_bit_for_another_target():
    nans = np.uint32([0x7FC00123, 0xFFC00456, 0x80000000]).view(np.float32)
    values = {0: nans, 1: nans[:1].reshape(()), 2: np.full(1 << 20, nans[1])}
    text = "a = f32[3] parameter(0)\nb = f32[] parameter(1)\nc = f32[1048576] parameter(2)\n"
    module = bind_parameters(
        hlow.parse(text + "ROOT t = (f32[3], f32[], f32[1048576]) tuple(a, b, c)"), values
    )
    hlow.compile(module).save("m.hlow")
    assert Path("m.hlow").stat().st_size < 1 << 16
    assert [x.tobytes() for x in hlow.load("m.hlow", "reference")()] == [x.tobytes() for x in values.values()]


def flipped(path, place):
    content = bytearray(Path(path).read_bytes())
    content[place] ^= 4
    Path(path).write_bytes(content)


def test_damage_to_small_weights_is_refused_at_once():
    hlow.compile(Model(5).source(24)).save("m.hlow")
    flipped("m.hlow", -1000)
    with pytest.raises(hlow.HlowError, match="m.hlow is damaged"):
        hlow.load("m.hlow")


def test_damage_to_mapped_weights_never_reaches_a_result_or_a_file(mapping):
    m = Model(6)
    hlow.compile(m.source(24)).save("m.hlow")
    flipped("m.hlow", -1000)
    loaded = hlow.load("m.hlow")
    uses = [lambda: m.check(loaded, 24)] * 2 + [lambda: loaded.save("out.hlow"), lambda: loaded.save("out.o")]
    for use in *uses, lambda: m.check(hlow.load("m.hlow", "reference"), 24):
        with pytest.raises(hlow.HlowError, match="m.hlow is damaged"):
            use()
    assert not list(Path().glob("out.*"))


def test_all_other_damage_to_a_mapped_file_is_refused_at_once(mapping):
    m = Model(7)
    hlow.compile(m.source(24)).save("m.hlow")
    whole = Path("m.hlow").read_bytes()
    places = [*range(8, len(whole) - m.nbytes, 211), len(whole) - m.nbytes - 1]
    altered = (whole[:n] + bytes([whole[n] ^ 4]) + whole[n + 1 :] for n in places)
    for content in (whole[:-1], whole[: -m.nbytes], whole + b"\0", *altered):
        Path("bad.hlow").write_bytes(content)
        with pytest.raises(hlow.HlowError, match="bad.hlow (is damaged|has format version)"):
            hlow.load("bad.hlow")


def test_weights_may_lie_in_a_safetensors_file_that_must_be_their_own(mapping):
    m, weights = Model(8), Path("m.hlow.safetensors")
    hlow.compile(m.source(24)).save("m.hlow", separate_weights=True)
    assert Path("m.hlow").stat().st_size < 1 << 16
    assert sum(x.nbytes for x in load_file(weights).values()) == m.nbytes
    m.check(hlow.load("m.hlow"), 24)
    hlow.compile(Model(9).source(24)).save("other.hlow", separate_weights=True)
    Path("other.hlow.safetensors").replace(weights)
    with pytest.raises(hlow.HlowError, match="does not hold the weights that were saved with m.hlow"):
        hlow.load("m.hlow")
    weights.unlink()
    with pytest.raises(hlow.HlowError, match="cannot read m.hlow.safetensors"):
        hlow.load("m.hlow")


@pytest.mark.parametrize("separate", [False, True])
def test_a_mapped_file_that_is_overwritten_gives_an_error_until_it_is_restored(mapping, separate):
    m, suffix = Model(11), ".hlow" + ".safetensors" * separate
    for name, each in ("m", m), ("o", Model(12)):
        hlow.compile(each.source(24)).save(f"{name}.hlow", separate_weights=separate)
    path, loaded = Path("m" + suffix), hlow.load("m.hlow")
    whole = path.read_bytes()
    for content in whole[: -m.nbytes] + Path("o" + suffix).read_bytes()[-m.nbytes :], b"":
        m.check(loaded, 24)
        path.write_bytes(content)
        os.utime(path, (0, 0))  # The clock may not have moved.
        with pytest.raises(hlow.HlowError, match="overwritten after it was loaded"):
            m.check(loaded, 24)
        path.write_bytes(whole)
    path.unlink()
    m.check(loaded, 24)


def test_a_file_of_weights_is_found_after_renaming_both_and_through_a_link():
    m = Model(13)
    Path("models").mkdir()
    hlow.compile(m.source(24)).save("models/m.hlow", separate_weights=True)
    Path("latest.hlow").symlink_to("models/m.hlow")
    m.check(hlow.load("latest.hlow"), 24)
    for suffix in ".hlow", ".hlow.safetensors":
        Path("models/m" + suffix).rename("models/old" + suffix)
    hlow.compile(Model(14).source(24)).save("models/m.hlow", separate_weights=True)
    m.check(hlow.load("models/old.hlow"), 24)


@pytest.mark.parametrize("path", ["m.hlow", "m.o"])
def test_only_a_file_of_weights_that_hlow_wrote_is_replaced(path):
    m = Model(15)
    executable = hlow.compile(m.source(1))
    for _ in range(2):
        executable.save(path, separate_weights=True)
    save_file({"layer": m.layer}, f"{path}.safetensors")
    with pytest.raises(hlow.HlowError, match="a file that hlow did not write has that name"):
        executable.save(path, separate_weights=True)
    np.testing.assert_array_equal(load_file(f"{path}.safetensors")["layer"], m.layer)


def test_no_command_replaces_the_weights_that_it_reads(cli):
    m = Model(16)
    hlow.compile(m.source(1)).save("m.hlow", separate_weights=True)
    Path("m.hlow").rename("old.hlow")
    for command in "run old.hlow -o m.hlow.safetensors", "compile old.hlow -o m.hlow --separate-weights":
        assert "it holds the program's weights" in cli(command)[2]
    m.check(hlow.load("old.hlow"), 1)
