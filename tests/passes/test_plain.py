"""A back end from outside sees dots of one type and no `pack`, and hlow's generators lose nothing by it."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.decisions import ZEN_5
from support.oracle import assert_identical
from support.pass_checks import nodes_of
from support.plugins import install

import hlow
from hlow import backends
from hlow.backends.cpu.backend import CpuBackend
from hlow.backends.reference import ReferenceBackend
from hlow.compiler.pipeline import backend_for
from hlow.explain.page import program_page, traced
from hlow.hlo import ops
from hlow.passes.plain import from_plain

RNG = np.random.default_rng(0)
X, W = RNG.integers(-9, 9, (300, 128), np.int8), RNG.integers(-9, 9, (128, 512), np.int8)


def layers(x, thin):
    """Its weights are packed, and so are the two columns."""
    y = jnp.dot(x, W, preferred_element_type=np.int32)
    return y @ thin.astype(np.int32)


ARGUMENTS = X, W.T[:, :2].copy()


def assert_plain(node):
    assert node.op is not ops.PACK
    assert node.op is not ops.DOT or all(x.dtype is node.dtype for x in node.operands)


def inspect(module):
    for node in nodes_of(module):
        assert_plain(node)
    return module


class Outside(ReferenceBackend):
    machine, left_out, modules = ZEN_5, (), []

    def passes(self, standard):
        return [step for step in standard if step.name not in self.left_out]

    def supports(self, node):
        assert_plain(node)
        return super().supports(node)

    def compile(self, module, options):
        self.modules.append(inspect(module))
        assert "pack" not in str(module)
        return super().compile(module, options)


def compiled(monkeypatch, base=Outside, function=layers, arguments=ARGUMENTS, **members):
    install(monkeypatch, "outside", type("Backend", (base,), members))
    run = hlow.compile(jax.jit(function).lower(*arguments), "outside")
    assert_identical(run(*arguments), np.asarray(jax.jit(function)(*arguments)))
    return run


@pytest.mark.parametrize("left_out", [(), ("fuse",), ("fuse", "simplify", "hoist", "fold-weights")])
def test_supports_and_compile_get_plain_modules(monkeypatch, left_out):
    assert not compiled(monkeypatch, left_out=left_out).fallbacks


def test_hlows_generators_get_the_narrow_operands_back(monkeypatch):
    compiled(monkeypatch, modules=(modules := []))
    assert [x.dtype.name for x in nodes_of(from_plain(*modules), ops.DOT)[0].operands] == ["s8", "s8"]


def test_c_from_a_plain_module_is_that_of_the_typed_one(monkeypatch):
    machine = replace(ZEN_5, triple="portable", features=frozenset({"simd128"}))
    compiled(monkeypatch, modules=(modules := []), machine=machine)
    stages, options = {}, hlow.backends.interface.Options
    for name, module in ("plain", *modules), ("typed", from_plain(*modules)):
        stages[name] = backends.CProgram.of(module, machine, options()).source
    assert stages["plain"] == stages["typed"]


@pytest.mark.parametrize("base", [Outside, CpuBackend])
def test_so_does_a_pass_in_any_place(monkeypatch, base):
    def passes(self, standard):
        return [each for step in standard for each in (step, backends.Pass("inspect", inspect))][1:]

    compiled(
        monkeypatch, base, lambda x, w: x.astype(int) @ jnp.astype(W, int) @ w.astype(int), passes=passes
    )


def test_a_device_without_the_narrow_type_still_gets_the_dot(monkeypatch):
    with pytest.warns(hlow.FallbackWarning):
        run = compiled(monkeypatch, types={"s32"}, left_out=("arrange-weights", "planes", "fuse"))
    assert set(run.fallbacks) == {"convert s8/s32"}


def test_a_few_narrow_constants_need_no_fallback(monkeypatch):
    def layer(x):
        return x @ jnp.astype(W[:, :16], np.float32)

    run = compiled(
        monkeypatch, Outside, layer, [X.astype("f4")], types={"f32"}, left_out=("arrange-weights",)
    )
    assert not run.fallbacks


def test_may_share_is_asked_about_plain_fusions(monkeypatch):
    asked = []

    def may_share(self, node, result, operand):
        asked.extend(inner for callee in node.called for inner in callee.nodes if inner.op is ops.DOT)
        return True

    def layer(x, bias):
        return jnp.dot(x, W, preferred_element_type=np.int32) + bias

    bias = np.ones((len(X), W.shape[1]), np.int32)
    compiled(monkeypatch, CpuBackend, layer, (X, bias), may_share=may_share)
    assert asked
    for dot in asked:
        assert_plain(dot)


def test_the_page_names_what_was_made_for_a_back_end(monkeypatch):
    install(
        monkeypatch,
        "outside",
        type("Backend", (Outside,), {"left_out": ("fuse",), "compile": ReferenceBackend.compile}),
    )
    report = traced(hlow.parse(jax.jit(layers).lower(*ARGUMENTS)), backend_for("outside"))
    assert all(node.name for node in report.module.nodes) and "<html" in program_page(report, "Not run.")
