"""The commands, on programs that draw random numbers or check their inputs."""

from pathlib import Path

import numpy as np
import pytest

import hlow
from hlow.cli import main
from hlow.hlo import ops
from hlow.kernel import elementwise

DRAW = "noise = f32[64] rng(f32[] constant(0), f32[] constant(1)), distribution=rng_uniform"
NO_DRAW = "noise = f32[64] iota(), iota_dimension=0"
CHECK = """holds = pred[] compare(n, s32[] constant(0)), direction=EQ
checked = token[] custom-call(holds), custom_call_target="hlow_check", custom_call_has_side_effect=true,
    backend_config="n must be 0" """
KINDS = pytest.mark.parametrize(
    "lines", [[DRAW], [NO_DRAW, CHECK], [DRAW, CHECK]], ids=["rng", "check", "both"]
)


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HLOW_TRACEBACK", "1")
    np.save("zero.npy", np.int32(0))
    np.save("one.npy", np.int32(1))
    yield
    hlow.seed(None)


@pytest.fixture
def cli(capsys):
    return lambda line: (main(line.split()), "".join(capsys.readouterr()))


def write(lines, last="cosine(noise)"):
    Path("p.hlo").write_text("\n".join(["n = s32[] parameter(0)", *lines, f"ROOT y = f32[64] {last}"]))


def test_a_seed_repeats_the_numbers_that_python_draws_with_it(cli):
    write([DRAW])
    for name, option in ("a", "--seed 7"), ("b", "--seed 7"), ("c", "--seed 8"), ("d", ""), ("e", ""):
        assert cli(f"run p.hlo zero.npy -o {name}.npz {option}")[0] == 0
    a, b, *others = (np.load(f"{name}.npz")["out0"].tobytes() for name in "abcde")
    hlow.seed(7)
    assert a == b == hlow.compile("p.hlo")(np.int32(0)).tobytes() and len({a, *others}) == 4


@KINDS
def test_check_passes(cli, lines):
    write(lines)
    status, out = cli("run p.hlo zero.npy --check")
    assert status == 0 and "check passed" in out


@KINDS
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fault_is_found_and_reduced(cli, lines, monkeypatch):
    apply = elementwise.apply
    swapped = {ops.COSINE: ops.SINE}
    monkeypatch.setattr(elementwise, "apply", lambda b, op, *rest: apply(b, swapped.get(op, op), *rest))
    write(lines)
    status, out = cli("run p.hlo zero.npy --check --seed 3")
    assert status == 1 and "differs is\n  %y = f32[64] cosine" in out and "no pass changes" in out
    assert ("--seed 3" in out) == (DRAW in lines)
    assert "reduced to 2\n" in cli("reduce p.hlo zero.npy -o small.hlo")[1]
    assert cli("run small.hlo small.npz --check")[0] == 1


def test_a_nan_is_traced_through_the_numbers_that_were_drawn(cli):
    write([DRAW.replace("constant(0)", "constant(-1)")], "log(noise)")
    status, out = cli("run p.hlo zero.npy --find-nan -o out.npz")
    nans = np.isnan(np.load("out.npz")["out0"])
    assert status == 1 and f"{nans.sum()} of its 64 elements are NaN, the first at [{nans.argmax()}]" in out


@KINDS
def test_kernels_are_timed_even_if_made_up_inputs_fail_a_check(cli, lines):
    write(lines)
    status, out = cli("bench p.hlo")
    assert status == 0 and "GFLOP/s" in out and "cosine" in out
    assert cli("explain p.hlo --html page.html")[0] == 0
    assert '"roofline":{"missing"' not in Path("page.html").read_text()


def test_a_check_that_given_inputs_fail_is_reported(cli):
    write([DRAW, CHECK])
    assert cli("run p.hlo one.npy") == cli("bench p.hlo one.npy") == (2, "hlow: n must be 0\n")
