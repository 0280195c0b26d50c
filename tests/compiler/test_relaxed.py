"""The option `relaxed`, by every way in. Winograd gains on any CPU, and shows in a result's last bits."""

import json
import re
import shlex
from pathlib import Path

import jax
import numpy as np
import pytest
from jax import lax

import hlow
from hlow.cli import main
from hlow.passes.relaxed import bf16_products, winograd

RNG = np.random.default_rng(0)
X, W = RNG.standard_normal((2, 16, 16, 64), np.float32), RNG.standard_normal((3, 3, 64, 64), np.float32)


def convolve(x):
    return lax.conv_general_dilated(x, W, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))


TEXT = jax.jit(convolve).lower(X).as_text(debug_info=True)


@pytest.fixture(scope="module")
def strict():
    return hlow.compile(TEXT, relaxed=False)(X)


@pytest.fixture(scope="module")
def is_relaxed(strict):
    def judge(result):
        """Strict code gives the same sums to within a few roundings, however it is compiled."""
        error = abs(result - strict).max() / abs(strict).max()
        assert error < 0.02
        return error > 1.5e-6

    return judge


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("HLOW_RELAXED", raising=False)
    Path("p.mlir").write_text(TEXT)


@pytest.fixture
def cli(capsys):
    def run(line, status=0):
        found = main(shlex.split(line))
        printed = "".join(capsys.readouterr())
        assert found == status, printed
        return printed

    return run


def test_it_is_off_by_default_and_in_the_key_of_the_cache(monkeypatch, is_relaxed):
    monkeypatch.setenv("HLOW_CACHE_DIR", "cache")
    assert not is_relaxed(hlow.compile(TEXT)(X))
    assert is_relaxed(hlow.compile(TEXT, relaxed=True)(X))
    assert not is_relaxed(hlow.compile(TEXT)(X))
    monkeypatch.setenv("HLOW_RELAXED", "1")
    assert is_relaxed(hlow.compile(TEXT)(X))
    assert not is_relaxed(hlow.compile(TEXT, relaxed=False)(X))


def test_only_a_plain_yes_or_no_is_taken(monkeypatch):
    with pytest.raises(hlow.HlowError, match="relaxed must be True or False, not 'no'"):
        hlow.compile(TEXT, relaxed="no")
    monkeypatch.setenv("HLOW_RELAXED", "off")
    with pytest.raises(hlow.HlowError, match="HLOW_RELAXED must be 1 or 0, not 'off'"):
        hlow.compile(TEXT)


def test_jit_with_a_size_that_varies(monkeypatch, is_relaxed):
    monkeypatch.setenv("HLOW_CACHE_DIR", "cache")
    for relaxed in (True, False):
        assert is_relaxed(hlow.jit(convolve, shapes=["n, _, _, _"], relaxed=relaxed)(X)) == relaxed


def test_a_saved_file_keeps_it_when_compiled_again(cli, monkeypatch, is_relaxed):
    hlow.compile(TEXT, relaxed=True).save("a.hlow")
    cli("compile a.hlow -o b.hlow")
    cli("compile a.hlow --no-relaxed -o strict.hlow")
    hlow.load("b.hlow", "reference").save("c.hlow")
    assert is_relaxed(hlow.load("c.hlow", "cpu")(X))
    assert "has its own numerics" in cli("run strict.hlow --relaxed", 2)
    monkeypatch.setenv("HLOW_RELAXED", "1")
    assert not is_relaxed(hlow.load("strict.hlow")(X))


def test_a_library_keeps_it(monkeypatch):
    offers, offer = [], winograd._offer
    executable = hlow.compile(TEXT, relaxed=True)
    monkeypatch.setattr(winograd, "_offer", lambda *given: offers.append(given) or offer(*given))
    executable.save("model.o")
    assert offers


def test_explain_says_where_and_which(cli):
    place = r"(Winograd F\(.*\)|factors rounded to bf16)\s+%\S+, convolution of .*, at test_relaxed.py:\d+"
    assert re.search(place, cli("explain p.mlir --relaxed"))
    assert "Relaxed" not in cli("explain p.mlir")
    cli("explain p.mlir --relaxed --no-run --html page.html")
    data = json.loads(re.search(r'type="application/json">(.*?)</script>', Path("page.html").read_text())[1])
    assert re.search(place, "\n".join(data["relaxed"]))
    Path("none.hlo").write_text("ROOT y = f32[4] negate(f32[4] parameter(0))")
    assert "Relaxed numerics changed nothing" in cli("explain none.hlo --relaxed")


def test_the_pass_needs_the_option(cli):
    assert "needs --relaxed" in cli("opt p.mlir --passes relax", 2)


def test_a_check_gives_the_error_and_fails_on_a_large_one(cli, monkeypatch):
    printed = cli("run p.mlir --relaxed --check")
    assert "check passed: without --relaxed" in printed
    assert 1e-7 < float(re.search(r"out0 has a relative error of (\S+)", printed)[1]) < 0.01
    monkeypatch.setattr(winograd, "_convolved", lambda node, *_: hlow.hlo.build.full_like(node, 1))
    monkeypatch.setattr(bf16_products, "_products", winograd._convolved)
    assert "--relaxed moves out0 by more than 10%" in cli("run p.mlir --relaxed --check", 1)
