"""The templates, the conformance kit, and the guide's back end."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, gpu_programs
from support.plugins import environment_with

from hlow.cli import main
from hlow.cli.porting import scaffold, worker
from hlow.cli.porting.cases import CASES, TYPES
from hlow.target.gpu import nvidia
from hlow.toolchain import tools

SAMPLE = [f"--only={name}" for name in ("copy", "divide", "gather", "scatter", "while", "attention")]


def kit(environment, *arguments):
    command = [sys.executable, "-m", "hlow", "backend", "test", *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.fixture
def new(tmp_path):
    def write(kind, old="", replacement=""):
        assert main(["backend", "new", str(tmp_path / "my-chip"), "--kind", kind]) == 0
        source = tmp_path / "my-chip/hlow_my_chip/__init__.py"
        assert old in source.read_text()
        source.write_text(source.read_text().replace(old, replacement))
        return environment_with(tmp_path / "my-chip", tmp_path / "site")

    return write


@pytest.mark.parametrize("kind", ["cpu", "gpu", "c", "hlo"])
def test_a_template_works_unedited(kind, new):
    if kind in ("cpu", "c") and not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    done = kit(new(kind), "my-chip", *SAMPLE, "--types", "f32,s8")
    expected = (
        "1 ran on my-chip, 10 needed the CPU" if kind == "hlo" else "11 ran on my-chip, 0 needed the CPU"
    )
    assert done.returncode == 0 and expected in done.stdout, done.stdout + done.stderr
    if kind == "hlo":
        assert re.search(r"implement these ops.* divide \(2\)", done.stdout) and "CPU: s8." in done.stdout
    else:
        files = scaffold.files("chip", kind)
        assert sum(text.count("\n") for text in files.values()) < 200


def test_llvm_takes_what_the_gpu_template_renders(new, tmp_path):
    """The simulator ignores a kernel's attributes. A long sum uses every part of the dialect."""
    environment = new("gpu", "has_cooperative_launch=False", "has_cooperative_launch=True")
    (tmp_path / "total.hlo").write_text(gpu_programs.TOTAL)
    command = [sys.executable, "-m", "hlow", "compile", "total.hlo", "--target=my-chip", "--emit=llvm"]
    text = subprocess.check_output(command, env=environment, cwd=tmp_path, text=True)
    ptx = tools.for_gpu(nvidia("sm_90"), text, "assembly").decode()
    assert re.search(r"\.reqntid 256\b", ptx) and "nanosleep" in ptx


def test_the_simulator_refuses_a_shuffle_that_is_narrower_than_the_warp(new):
    done = kit(new("gpu", "warp=32", "warp=64"), "my-chip", "--only=reduce, rows", "--types=f32")
    assert done.returncode == 1 and "reaches 32 lanes, and this GPU's warps have 64" in done.stdout


RUN = "        return self.program.run("


@pytest.mark.parametrize(
    "old, planted, cell, said",
    [
        ('instruction("negate", y)', 'instruction("negate", x)', "WRONG", "and should be"),
        (RUN, f"        arguments[0][...] = 0\n{RUN}", "WRONG", "changed an argument"),
        (RUN, f"        {{}}['key']\n{RUN}", "ERROR", "KeyError: 'key'"),
        (
            RUN,
            f"        __import__('os').kill(__import__('os').getpid(), 9)\n{RUN}",
            "CRASH",
            "ended with Killed",
        ),
    ],
)
def test_the_kit_finds_a_planted_fault(old, planted, cell, said, new):
    done = kit(new("hlo", old, planted), "my-chip", "--only=subtract", "--types=f32,f64")
    assert done.returncode == 1 and re.search(rf"subtract +{cell}\b", done.stdout)
    assert said in done.stdout and "test my-chip --only subtract --types f32" in done.stdout


def test_the_kit_outlasts_a_hang_and_stops_if_nothing_can_be_copied(new):
    done = kit(
        new("hlo", RUN, f"        __import__('time').sleep(99)\n{RUN}"),
        "my-chip",
        "--types=f32",
        "--timeout=1",
    )
    assert done.returncode == 1 and "HANG" in done.stdout and "were not run" in done.stdout


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_cpu_passes_the_kit(case):
    types = [type for type in TYPES if case.applies(type)]
    assert worker.judge(case, types[CASES.index(case) % 3 :: 3] or types, "cpu") == ("ok", "")


@pytest.mark.parametrize(
    "arguments, cause",
    [
        (["new", "Bad Name", "--kind", "c"], "cannot name a back end"),
        (["new", "cpu", "--kind", "c"], "installed already"),
        (["new", "taken", "--kind", "c"], "exists already"),
        (["new", "missing/chip", "--kind", "c"], "No such file"),
        (["test", "absent"], "unknown target"),
        (["test", "cpu", "--only", "absent"], "no case"),
        (["test", "cpu", "--types", "f31"], "no type"),
        (["test", "cpu", "--only", "fft", "--types", "s8"], "applies"),
    ],
)
def test_refusals(arguments, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("taken").mkdir()
    assert main(["backend", *arguments]) == 2 and cause in capsys.readouterr().err
    assert list(tmp_path.rglob("*")) == [tmp_path / "taken"]


def test_wren(tmp_path):
    environment = environment_with(ROOT / "examples/wren", tmp_path)
    done = kit(environment, "wren", *SAMPLE, "--only=dot", "--only=sort", "--types=f32,s8")
    assert done.returncode == 0 and "15 ran on wren" in done.stdout, done.stdout + done.stderr
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", ROOT / "examples/wren/tests"]
    subprocess.run(command, env=environment, check=True)


def test_the_guides_code_is_code_that_is_tested():
    files = [*ROOT.glob("examples/wren/**/*.py"), *ROOT.glob("src/hlow/cli/porting/templates/*/*.py.in")]
    tested = " ".join(" ".join(file.read_text().split()) for file in files)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/backends.md").read_text(), re.DOTALL)
    assert blocks and not [block for block in blocks if " ".join(block.split()) not in tested]
