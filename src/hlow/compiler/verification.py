"""HLOW_VERIFY=1: checks each stage of a compilation as it is offered to the observer."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from hlow.backends.interface import Observer
from hlow.errors import HlowError
from hlow.hlo.ir import Module
from hlow.hlo.verifier import verify as verify_module
from hlow.kernel.printer import Listing
from hlow.kernel.verifier import verify as verify_functions
from hlow.nests.verifier import verify_nests
from hlow.plan.thunks import Plan
from hlow.plan.verifier import verify_plan


def _verify_nests_and_plan(plan: Plan) -> None:
    for run in plan.kernels:
        try:
            if run.schedule.nests:
                verify_nests(run.schedule.nests)
        except HlowError as error:
            raise HlowError(f"in %{run.node.name}: {error}") from None
    verify_plan(plan)


# A stage's type, and its verifier. Another back end may give a stage of its own the same name.
_VERIFIERS: dict[str, tuple[type, Callable[[Any], None]]] = {
    "input": (Module, verify_module),
    "pass": (Module, verify_module),
    "optimised": (Module, verify_module),
    "plan": (Plan, _verify_nests_and_plan),
    "kernels": (Listing, lambda listing: verify_functions(listing.functions)),
}


def verifying(observe: Observer) -> Observer:
    def observe_and_verify(stage: str, make: Callable[[], object]) -> None:
        make = functools.cache(make)
        observe(stage, make)  # First, so that a dump holds the stage at fault.
        if not (row := _VERIFIERS.get(stage.partition(":")[0])):
            return
        kind, verify = row
        made = make()
        for each in made.values() if isinstance(made, dict) else [made]:  # Several chips have one each.
            try:
                if isinstance(each, kind):
                    verify(each)
            except (HlowError, AssertionError) as error:
                raise HlowError(f"the stage {stage!r} is invalid: {error}") from error

    return observe_and_verify
