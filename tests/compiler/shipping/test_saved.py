""".hlow files."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import hlow
from hlow.backends import artifact, container
from hlow.backends.cpu.backend import CpuBackend
from hlow.compiler.executable import program_of
from hlow.readers.source import Source
from hlow.readers.state import StateArray
from hlow.target import cpu

# version-1.hlow was saved from this program. Every later hlow must run it: never write it again.
FIXTURE = Path(__file__).with_name("version-1.hlow")
PROGRAM = """module @kept {
  func.func @main(%x: tensor<4xf32>, %n: tensor<i32>) -> (tensor<4xf32>, tensor<i32>) {
    %c = stablehlo.constant dense<[0.5, 0.25, 0.125, 2.0]> : tensor<4xf32>
    %scaled = stablehlo.multiply %x, %c : tensor<4xf32>
    %y = chlo.atanh %scaled : tensor<4xf32> -> tensor<4xf32>
    %m = stablehlo.multiply %n, %n : tensor<i32>
    return %y, %m : tensor<4xf32>, tensor<i32>
  }
}"""
X = np.float32([1, -2, 3, 0.25])


# version-2.hlow was saved from `second_program`, with its weights in panels. Never write it again either.
SECOND_FIXTURE = FIXTURE.with_name("version-2.hlow")
WEIGHTS = (np.arange(128 * 64).reshape(128, 64) * 7 % 23 - 11).astype(np.float32)
ADD = """HloModule add, symbols={n:1..}, sizes={"n"}
sum { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }
ENTRY e {
  w = f32[128,64] parameter(0)
  x = f32[$0,64] parameter(1)
  total = f32[64] parameter(2)
  calls = s32[2] parameter(3)
  y = f32[$0,128] dot(x, w), lhs_contracting_dims={1}, rhs_contracting_dims={1}
  zero = f32[] constant(0)
  added = f32[64] reduce(x, zero), dimensions={0}, to_apply=sum
  new_total = f32[64] add(total, added)
  steps = s32[2] constant({1, 10})
  new_calls = s32[2] add(calls, steps)
  ROOT r = (f32[$0,128], f32[64], s32[2]) tuple(y, new_total, new_calls)
}"""
PROJECT = """ENTRY e {
  w = f32[128,64] parameter(0)
  total = f32[64] parameter(1)
  y = f32[128] dot(total, w), lhs_contracting_dims={0}, rhs_contracting_dims={1}
  ROOT r = (f32[128], f32[64]) tuple(y, total)
}"""


def second_program():
    state = StateArray.of("total", WEIGHTS[0]), StateArray.of("calls", np.zeros(2, np.int32))
    add = Source("hlo", ADD, "add", (WEIGHTS,), state=state)
    project = Source("hlo", PROJECT, "project", (WEIGHTS,), state=state[:1])
    return hlow.compile({"add": add, "project": project}, bounds={"n": 12})


def check_second(executable):
    add, project = executable.functions["add"], executable.functions["project"]
    for x in WEIGHTS[1:2], WEIGHTS[2:9]:
        np.testing.assert_array_equal(add(x), x @ WEIGHTS.T)
    np.testing.assert_array_equal(project(), WEIGHTS @ WEIGHTS[:9].sum(0))
    assert executable.state["calls"].tolist() == [2, 20]
    with pytest.raises(hlow.HlowError, match="at most 12"):
        add(WEIGHTS[:13])


def check(executable):
    y, square = executable(X.copy(), np.int32(7))
    np.testing.assert_allclose(y, np.arctanh([0.5, -0.5, 0.375, 0.5]), rtol=1e-6)
    assert square == 49


@pytest.fixture
def compilations(monkeypatch):
    """Counts from the moment that p.hlow is saved."""
    hlow.compile(PROGRAM).save(Path("p.hlow"))
    chips, original = [], CpuBackend.compile

    def compile(self, *arguments):
        chips.append(self.machine.chip)
        return original(self, *arguments)

    monkeypatch.setattr(CpuBackend, "compile", compile)
    return chips


def rewrite(**changes):
    with open("p.hlow", "rb") as file:
        header, blobs = container.read(file)
    with open("p.hlow", "wb") as file:
        container.write(file, artifact.Artifact(header | changes, blobs))


def test_loading_does_not_compile_and_saves_the_same_file(compilations):
    check(loaded := hlow.load("p.hlow"))
    loaded.save("again.hlow")
    assert Path("again.hlow").read_bytes() == Path("p.hlow").read_bytes() and not compilations


def test_a_fresh_process_without_a_cache_generates_no_code(compilations, monkeypatch):
    monkeypatch.setenv("HLOW_CACHE_DIR", "")
    script = "import hlow.toolchain.native as native, hlow; del native.request; hlow.load('p.hlow')"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_other_caches_and_cores_need_no_compiling(compilations, monkeypatch):
    monkeypatch.setattr(CpuBackend, "machine", replace(cpu.host(), cores=99, l2_bytes=1 << 16))
    check(hlow.load("p.hlow"))
    assert not compilations


def test_another_processor_compiles_again(compilations, monkeypatch):
    monkeypatch.setattr(
        CpuBackend, "machine", replace(cpu.host(), features=cpu.host().features - {"aes", "neon"})
    )
    check(hlow.load("p.hlow"))
    assert len(compilations) == 1


def test_a_chip_that_this_machine_cannot_stand_in_for_gives_way(compilations):
    rewrite(target="cpu:of-the-future", made_for=["cpu:of-the-future"])
    check(hlow.load("p.hlow"))
    assert compilations == [cpu.host().chip]


def test_a_file_of_the_first_version_still_runs(compilations):
    check(hlow.load(FIXTURE))
    check(hlow.load(FIXTURE, "reference"))


@pytest.mark.parametrize("target", [None, "reference"])
def test_a_file_of_the_second_version_still_runs(target):
    check_second(hlow.load(SECOND_FIXTURE, target))


def test_functions_state_and_variants_are_loaded_without_compiling(compilations):
    check_second(original := second_program())
    original.save("p.hlow")
    compilations.clear()
    check_second(hlow.load("p.hlow"))
    assert not compilations


def test_a_file_of_the_first_version_can_be_saved_again():
    hlow.load(FIXTURE).save("p.hlow")
    check(hlow.load("p.hlow", "reference"))


def test_donation_and_the_target_are_kept():
    hlow.compile(PROGRAM, donate=[0]).save("p.hlow")
    x = X.copy()
    assert np.shares_memory(hlow.load("p.hlow")(x, np.int32(1))[0], x)
    hlow.compile(PROGRAM, "reference").save("p.hlow")
    check(loaded := hlow.load("p.hlow"))
    assert type(program_of(loaded).runner).__name__ == "Interpreted"


def test_a_cut_or_altered_file_is_refused(compilations):
    whole = Path("p.hlow").read_bytes()
    places = [*range(30), *range(30, len(whole), 97), len(whole) - 1]
    altered = [whole[:n] + bytes([whole[n] ^ 4]) + whole[n + 1 :] for n in places]
    for content in (*altered, *(whole[:n] for n in places), whole + b"\0"):
        Path("bad.hlow").write_bytes(content)
        with pytest.raises(
            hlow.HlowError, match="bad.hlow (is damaged|is not a file that|has format version)"
        ):
            hlow.load("bad.hlow")


def test_other_refusals_say_why(compilations):
    with pytest.raises(hlow.HlowError, match="hlow.load"):
        hlow.compile("p.hlow")
    with pytest.raises(hlow.HlowError, match="cannot read missing.hlow"):
        hlow.load("missing.hlow")
    with pytest.raises(hlow.HlowError, match="cannot write nowhere/p.hlow"):
        hlow.load("p.hlow").save("nowhere/p.hlow")
    rewrite(saved_version=3)
    with pytest.raises(hlow.HlowError, match="version 3.*upgrade"):
        hlow.load("p.hlow")


def test_the_commands_write_and_take_one(cli, compilations):
    Path("p.mlir").write_text(PROGRAM)
    np.savez("weights.npz", in0=X)
    np.save("n.npy", np.int32(7))
    assert cli("compile p.mlir --weights weights.npz -o baked.hlow")[0] == 0
    status, out, _ = cli("run baked.hlow n.npy --check")
    assert (status, len(compilations)) == (0, 1) and "0.549306" in out and "49" in out
    assert cli("compile baked.hlow -o baked.o")[0] == 0
    Path("baked.hlow").write_bytes(Path("baked.hlow").read_bytes()[:-1])
    assert cli("run baked.hlow") == (2, "", "hlow: baked.hlow is damaged: its checksum is wrong\n")
