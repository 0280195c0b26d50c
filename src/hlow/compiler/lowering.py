"""Takes a module through a back end's passes to its artifact, with the CPU standing in where it must."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from hlow.backends import registry
from hlow.backends.artifact import pack
from hlow.backends.interface import Backend, Options, Signature, is_built_in
from hlow.compiler.compiled import Compiled
from hlow.compiler.dump.request import checked, enabled_passes
from hlow.errors import HlowError
from hlow.hlo import build, ops
from hlow.hlo.custom_calls import CLAIMED, UNINITIALISED
from hlow.hlo.ir import Implicit, Module, Node
from hlow.hlo.rewrite import rewrite_computations, rewrite_module, rewrite_nodes, with_arrays
from hlow.hlo.shapes import leaves
from hlow.passes.fusion import unfused
from hlow.passes.fusion.fuse import fuse, fuse_without_new_ops
from hlow.passes.implicit import make_explicit
from hlow.passes.pipeline import Pass, run_passes, standard_passes
from hlow.passes.plain import from_plain, plain_kernel, to_plain
from hlow.target.machine import Machine

# These compute nothing, so they are never claimed, and not reported.
_PLUMBING = (ops.PARAMETER, ops.CONSTANT, ops.TUPLE, ops.GET_TUPLE_ELEMENT, ops.AFTER_ALL)
_CONTROL = (ops.WHILE, ops.CONDITIONAL, ops.CALL)


def describe(node: Node) -> str:
    if node.op is ops.CUSTOM_CALL:
        return f"custom-call {node.attrs['target']}"
    types = dict.fromkeys(leaf.dtype.name for x in (*node.operands, node) for leaf in leaves(x.shape))
    return f"{node.op.name} {'/'.join(types)}"


class Lowering:
    """The observer gets the stage "input", "pass:NAME" after each pass, "optimised", then the back end's.

    If the CPU must stand in, "split" says for what, and the stages from fusion on come once for each piece.
    Code from outside hlow gets the expanded module only in the form of `passes.plain`.
    """

    def __init__(self, backend: Backend, options: Options) -> None:
        vetoes = type(backend).may_share is not Backend.may_share
        self.backend = backend
        self.options = replace(options, may_share=self._may_share if vetoes else None)
        self.table = enabled_passes(backend.passes(standard_passes(options.relaxed)))
        if type(backend).claim is not Backend.claim:
            self.table.insert(self._position("expand", 0), Pass("claim", self._claim))
        expansion = self._position("expand", len(self.table))
        self._expands = expansion < len(self.table)
        self._is_plain = False  # whether the early passes' result had to be made so
        self._generates_code = is_built_in(backend.compile) and is_built_in(backend.export)
        for n in range(expansion + 1, len(self.table)):
            if not is_built_in(self.table[n].run):
                is_read_by_us = self._generates_code or any(is_built_in(x.run) for x in self.table[n + 1 :])
                self.table[n] = _on_plain_modules(self.table[n], is_read_by_us)
        if not (self._generates_code or self._takes_everything()):
            self.table = [x._replace(run=fuse_without_new_ops) if x.run is fuse else x for x in self.table]
        cut = self._position("fuse", len(self.table))
        self._early, self._late = self.table[:cut], self.table[cut:]

    def _position(self, name: str, otherwise: int) -> int:
        return next((n for n, step in enumerate(self.table) if step.name == name), otherwise)

    def optimise(self, module: Module) -> Module:
        """For a program that cannot be split."""
        module, implicit = self._pure(module)
        module, refused = self._before_fusion(module)
        if self.backend.links_custom_calls:
            refused = [node for node in refused if node.op is not ops.CUSTOM_CALL]
        if refused:
            names = ", ".join(dict.fromkeys(map(describe, refused)))
            raise HlowError(f"the target {self.backend.target} cannot run {names} without help from the CPU")
        return replace(self._finish(module), implicit=implicit)

    def shown(self, module: Module) -> Module:
        """What `compile` gives the back end or, if it must split the program, what it splits."""
        module, refused = self._before_fusion(self._pure(module)[0])
        return module if refused else self._finish(module)

    def compile(self, module: Module) -> Compiled:
        module, implicit = self._pure(module)
        signature, donated = Signature.of(module), list(self.options.donated)
        module, refused = self._before_fusion(module)
        if not refused:
            artifact = self.backend.compile(self._finish(module), self.options)
            self.options.observe("machine code", lambda: None)
            return Compiled(signature, donated, artifact, None, implicit)
        from hlow.compiler.fallback.partition import Partition

        partition, options, pieces = Partition(module, refused), replace(self.options, donated=()), []
        fallbacks = [describe(node) for node in refused if node.op not in _PLUMBING]
        self.options.observe("split", lambda: ", ".join(dict.fromkeys(fallbacks)))
        on_host = Lowering(registry.find("cpu"), replace(options, observe=checked(Options.observe)))
        for piece, on_cpu in partition.pieces:
            if on_cpu:
                with unfused.listening():  # Like the observer, a listener hears only of the target's pieces.
                    pieces.append((on_host.compile(piece), True))
            else:
                artifact = self.backend.compile(self._finish(piece), options)
                pieces.append((Compiled(Signature.of(piece), [], artifact), False))
        return Compiled(signature, donated, pack((partition.routines, pieces)), fallbacks, implicit)

    def _pure(self, given: Module) -> tuple[Module, Implicit]:
        """This is no pass, since no back end may leave it out."""
        self.options.observe("input", lambda: given)
        # Code from outside hlow is promised an array as each constant's value, and never a `Weight`.
        is_all_ours = (
            self._generates_code and is_built_in(self.backend.passes) and is_built_in(self.backend.claim)
        )
        return make_explicit(given if is_all_ours else with_arrays(given))

    def _run(self, module: Module, table: Sequence[Pass]) -> Module:
        observe = self.options.observe
        return run_passes(
            module,
            self.backend.machine,
            table=table,
            observer=lambda name, result, _: observe(f"pass:{name}", lambda: result),
        )

    def _finish(self, module: Module) -> Module:
        if self._is_plain and self._late:
            module = from_plain(module)
        result = self._run(module, self._late)
        if self._expands and not self._generates_code:
            result = to_plain(result)
        self.options.observe("optimised", lambda: result)
        return result

    def _before_fusion(self, given: Module) -> tuple[Module, list[Node]]:
        """The module so far, and what the back end does not take of it."""
        module = self._run(given, self._early)
        if self._takes_everything():
            return module, []
        plain = to_plain(module) if self._expands else module
        if not (refused := self._refused(plain)):
            return module, []
        module, self._is_plain = plain, self._expands
        if stand_ins := {node.op for node in refused if _stand_in(node)}:
            module = rewrite_module(module, lambda node: _stand_in(node) if node.op in stand_ins else None)
            refused = self._refused(module)
        return module, refused

    def _takes_everything(self) -> bool:
        asks_by_lists = getattr(self.backend.supports, "__func__", None) is Backend.supports
        return asks_by_lists and self.backend.ops is None and self.backend.types is None

    def _refused(self, module: Module) -> list[Node]:
        nodes = (node for computation in module.computations for node in computation.nodes)
        return [node for node in nodes if not (_is_claimed(node) or self.backend.supports(node))]

    def _may_share(self, node: Node, result: int, operand: int) -> bool:
        return self.backend.may_share(plain_kernel(node), result, operand)

    def _claim(self, module: Module) -> Module:
        def rule(node: Node) -> Node | None:
            if node.op in _PLUMBING or (name := self.backend.claim(node)) is None:
                return None
            return build.make(
                ops.CUSTOM_CALL,
                *node.operands,
                shape=node.shape,
                target=name,
                backend_config=CLAIMED,
                has_side_effect=node.has_effect,
            )

        callers = (node for computation in module.computations for node in computation.nodes)
        combiners = {callee for node in callers if node.op not in _CONTROL for callee in node.called}
        return rewrite_computations(module, lambda c: c if c in combiners else rewrite_nodes(c, rule))


def _on_plain_modules(step: Pass, narrows_again: bool) -> Pass:
    def run(module: Module, *machine: Machine) -> Module:
        result = step.run(to_plain(module), *machine)
        return from_plain(result) if narrows_again else result

    return step._replace(run=run)


def _stand_in(node: Node) -> Node | None:
    """What does as well, for a back end that has no uninitialised arrays or no barriers."""
    if node.op is ops.OPT_BARRIER:
        return node.operands[0]
    return build.full_like(node, 0) if _is_blank(node) else None


def _is_claimed(node: Node) -> bool:
    return node.op is ops.CUSTOM_CALL and node.attrs["backend_config"] == CLAIMED


def _is_blank(node: Node) -> bool:
    return node.op is ops.CUSTOM_CALL and node.attrs["target"] == UNINITIALISED
