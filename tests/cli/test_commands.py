import os
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import hlow
from hlow.backends.reference import Interpreted
from hlow.cli import main
from hlow.explain import results

PROGRAM = """HloModule m
ENTRY e {
  left = f32[3] parameter(0)
  right = f32[3] parameter(1)
  ROOT r = f32[3] subtract(left, right), metadata={source_file="model.py" source_line=7}
}"""
X, Y = np.float32([5, 7, 9]), np.float32([1, 2, 3])
HLOW = [sys.executable, "-m", "hlow"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("HLOW_TRACEBACK", raising=False)
    Path("p.hlo").write_text(PROGRAM)
    np.save("x.npy", X)
    np.save("y.npy", Y)


@pytest.fixture
def cli(capsys):
    return lambda line: (main(line.split()), *capsys.readouterr())


def test_run_takes_npy_files_in_order(cli):
    status, out, _ = cli("run p.hlo x.npy y.npy -o out.npz --check")
    assert status == 0 and "out0  f32[3]  [4, 5, 6]" in out and "check passed" in out
    assert np.load("out.npz")["out0"].tolist() == [4, 5, 6]


@pytest.mark.parametrize("keys", [("in0", "in1"), ("arr_0", "arr_1"), ("left", "right")])
@pytest.mark.parametrize("name", ["i.npz", "i.safetensors"])
def test_run_takes_keyed_files(cli, keys, name):
    content = {keys[1]: Y, keys[0]: X}
    np.savez("i.npz", **content)
    safetensors.numpy.save_file(content, "i.safetensors")
    assert cli(f"run p.hlo {name}") == (0, "out0  f32[3]  [4, 5, 6]\n", "")


@pytest.mark.parametrize(
    "name, dtype",
    [("bf16", "bfloat16"), ("f8e5m2", "float8_e5m2"), ("f8e4m3fn", "float8_e4m3fn"), ("s4", "int4")],
)
def test_narrow_types_survive_a_round_trip(cli, name, dtype):
    Path("narrow.hlo").write_text(f"x = f32[3] parameter(0)\nROOT y = {name}[3] convert(x)")
    Path("widen.hlo").write_text(f"x = {name}[3] parameter(0)\nROOT y = f32[3] convert(x)")
    assert cli("run narrow.hlo y.npy -o o.npz --check")[0] == 0
    assert np.load("o.npz")["out0"].view(getattr(ml_dtypes, dtype)).astype(float).tolist() == [1, 2, 3]
    assert cli("run widen.hlo o.npz")[1] == "out0  f32[3]  [1, 2, 3]\n"


def test_safetensors_holds_bf16(cli):
    Path("p.hlo").write_text(PROGRAM.replace("f32", "bf16"))
    safetensors.numpy.save_file({"in0": X.astype("bfloat16"), "in1": Y.astype("bfloat16")}, "i.safetensors")
    assert cli("run p.hlo i.safetensors")[1] == "out0  bf16[3]  [4, 5, 6]\n"


@pytest.mark.parametrize(
    "shape", ["pred[20]", "s2[]", "u4[20]", "s64[20]", "f8e8m0fnu[20]", "c64[3,4]", "f16[0,3]"]
)
def test_random_inputs_are_seeded(cli, shape):
    Path("p.hlo").write_text(f"ROOT x = {shape} parameter(0)")
    first = cli("run p.hlo --check")
    assert first == cli("run p.hlo --check") and first[0] == 0 and "NaN" not in first[1]


def test_check_reports_a_difference(cli, monkeypatch):
    monkeypatch.setattr(Interpreted, "run", lambda *_: (np.float32([4, 5.5, 6]),))
    status, out, _ = cli("run p.hlo x.npy y.npy --check")
    assert status == 1 and "out0 differs in 1 of 3 elements; at [1] it is 5.0" in out


@pytest.mark.parametrize(
    "got, wanted, same",
    [(np.nan, np.nan, True), (1, np.nan, False), (1, np.inf, False), (1.00001, 1, True), (1.001, 1, False)],
)
def test_what_counts_as_a_difference(got, wanted, same):
    values, expected = ([np.float32([x, 1, -1e30])] for x in (got, wanted))
    assert (not results.differences(hlow.parse(PROGRAM), values, expected)) == same


@pytest.mark.parametrize(
    "line, message",
    [
        ("run absent.hlo", "cannot read absent.hlo"),
        ("run .", "cannot read ."),
        ("run x.npy", "is a file of arrays"),
        ("run p.hlo x.npy", "(right) is missing"),
        ("run p.hlo x.npy y.npy y.npy", "takes 2 arguments, not 3"),
        ("run p.hlo x.npy p.hlo", "p.hlo is not a .npy"),
        ("run p.hlo x.npy cut.npy", "cannot read cut.npy"),
        ("run p.hlo x.npy objects.npy", "cannot read objects.npy"),
        ("run p.hlo x.npy one.npz", "must be the only input"),
        ("run p.hlo one.npz", "no array for parameter 1 (right)"),
        ("run p.hlo three.npz", "more inputs than the 2"),
        ("run p.hlo -o absent/o.npz", "no directory absent"),
        ("run p.hlo -o p.hlo", "it is the program"),
        ("run p.hlo --target abacus", "unknown target"),
        ("opt p.hlo --passes dce,polish", "no pass named 'polish'"),
    ],
)
def test_bad_input_gets_one_line(cli, line, message):
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:-2])
    np.save("objects.npy", np.array([None]))
    np.savez("one.npz", X)
    np.savez("three.npz", X, X, X)
    status, out, error = cli(line)
    assert (status, out, error.count("\n")) == (2, "", 1) and message in error


@pytest.mark.parametrize(
    "failure, status, message",
    [
        (OSError(28, "Full"), 2, "o.npz: Full"),
        (KeyboardInterrupt(), 130, "interrupted"),
        (KeyError(), 70, "a bug"),
    ],
)
def test_a_failed_write_keeps_the_old_output(cli, monkeypatch, failure, status, message):
    def savez(file, **_):
        file.write(b"half")
        raise failure

    Path("o.npz").write_text("old")
    before = sorted(os.listdir())
    monkeypatch.setattr(np, "savez", savez)
    got, _, error = cli("run p.hlo x.npy y.npy -o o.npz")
    assert got == status and message in error and error.count("\n") == 1
    assert Path("o.npz").read_text() == "old" and sorted(os.listdir()) == before


def test_opt_prints_a_program_that_runs(cli):
    assert hlow.compile(cli("opt p.hlo")[1])(X, Y).tolist() == [4, 5, 6]
    assert "fusion" not in cli("opt p.hlo --passes dce,cse")[1]


def test_elided_constants_are_optimised_but_not_run(cli):
    Path("p.hlo").write_text(PROGRAM.replace("parameter(1)", "constant({...})"))
    status, out, _ = cli("opt p.hlo")
    assert status == 0 and "constant({...})" in out
    assert cli("run p.hlo")[0] == 2


def test_bench_profiles_each_kernel(cli):
    status, out, _ = cli("bench p.hlo x.npy y.npy")
    assert status == 0 and out.splitlines()[-1].endswith("model.py:7")
    assert [line.split()[0] for line in out.splitlines()[:5]] == [
        "target",
        "compile",
        "run",
        "scratch",
        "peaks",
    ]


def test_help_and_version_import_no_compiler():
    script = "import sys, hlow.cli as c; c.main(['-h']); c.main(['--version']); print(*sys.modules)"
    out = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "bench" in out and "\nhlow 0." in out and not {"numpy", "llvmlite", "rich"} & set(out.split())


def test_standard_input_and_a_closed_pipe():
    done = subprocess.run(
        [*HLOW, "run", "-", "x.npy", "y.npy"], input=PROGRAM, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (0, "out0  f32[3]  [4, 5, 6]\n")
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*HLOW, "opt", "p.hlo"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def test_closed_standard_input_is_empty(cli, monkeypatch):
    monkeypatch.setattr(sys, "stdin", None)
    status, _, error = cli("run -")
    assert status == 2 and "<stdin> is empty" in error
