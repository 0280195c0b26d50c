"""Makes a program a pure function, so that no back end needs random state or a way to fail.

Its random numbers then come from a last parameter, and its checks go into a last result.
"""

from __future__ import annotations

from dataclasses import replace

from hlow.hlo import build, ops
from hlow.hlo.custom_calls import is_check
from hlow.hlo.dtypes import S32, U64
from hlow.hlo.formulas.expression import Term, stack, where
from hlow.hlo.ir import Computation, Implicit, Module, Node
from hlow.hlo.shapes import ArrayShape
from hlow.passes.carry import carry_state
from hlow.passes.expand.rng import DRAWING, draws_from


def make_explicit(module: Module) -> tuple[Module, Implicit]:
    takes_seed = not module.ops.isdisjoint(DRAWING)
    checks = filter(is_check, module.nodes_of([ops.CUSTOM_CALL]))
    complaints = tuple(dict.fromkeys(node.attrs["backend_config"] for node in checks))
    if takes_seed:
        module = _taking_seed(module)
    if complaints:
        module = giving_status(module, complaints)
    return module, Implicit(takes_seed, complaints)


def _taking_seed(module: Module) -> Module:
    """The seed is the upper half of the 128-bit state, so that each call has 2^64 states to itself."""
    entry = module.entry
    seed = build.parameter(len(entry.parameters), ArrayShape(U64), "seed")
    code = draws_from(module, stack([Term(seed).like(0), Term(seed)], 0).node)
    return replace(module, entry=Computation(entry.name, [*entry.parameters, seed], *code))


def giving_status(module: Module, complaints: tuple[str, ...]) -> Module:
    """Its result becomes a pair, of the old one and the status of the first check that failed."""
    codes = {complaint: code for code, complaint in Implicit(complaints=complaints).statuses.items()}

    def step(check: Node, before: Node) -> tuple[Node, Node]:
        status = Term(before)
        is_first_failure = status.equals(0) & ~Term(check.operands[0])
        after = where(is_first_failure, codes[check.attrs["backend_config"]], status)
        return build.make(ops.AFTER_ALL), after.node

    code = carry_state(module, is_check, step, build.constant(0, S32))
    aliases = tuple(alias._replace(output_path=(0, *alias.output_path)) for alias in module.aliases)
    return replace(
        module, entry=Computation(module.entry.name, module.entry.parameters, *code), aliases=aliases
    )
