"""Runs the kit's cases in a process of its own, since a new back end may crash or hang.

Each line of input is JSON for [case, types], and each line of output for [verdict, detail].
"""

from __future__ import annotations

import json
import os
import sys
import traceback
import warnings
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from hlow.cli.porting.cases import CASES, KitCase
from hlow.compiler import entry
from hlow.compiler.arguments import Array
from hlow.compiler.dump.request import asking
from hlow.compiler.executable import program_of
from hlow.compiler.fallback.runner import SplitRunner
from hlow.errors import FallbackWarning, HlowError
from hlow.explain import results
from hlow.hlo import build
from hlow.hlo.ir import Computation, Module, Node
from hlow.hlo.rewrite import inlined
from hlow.readers import parse

_SPECIAL = (0.0, -0.0, 1.0, np.inf, -np.inf, np.nan, 2.5, 1000.0)


def _values(case: KitCase, parameter: Node) -> Array:
    random = np.random.default_rng(zlib.crc32(f"{case.name} {parameter.name}".encode()))
    dtype, dims = parameter.dtype, parameter.dims
    values: Any
    if parameter.name in ("i", "j"):
        values = random.integers(-2, 11, dims)
    elif dtype.kind == "pred":
        values = random.integers(0, 2, dims)
    elif dtype.is_integer:
        large = random.integers(-(1 << 63), 1 << 63, dims)
        values = np.where(random.random(dims) < 0.5, large, random.integers(-3, 9, dims))
    elif dtype.is_complex:
        values = random.normal(size=dims) + 1j * random.normal(size=dims)
    elif case.stage == "elementwise":
        values = 2 * random.normal(size=dims)
        values[random.permutation(dims[0])[: len(_SPECIAL)]] = _SPECIAL
    elif case.stage == "models":
        values = random.normal(size=dims) / 3
    else:  # Their sums are exact in any order. Adding zero leaves no negative zero.
        values = random.integers(-4, 5, dims) / 4 + 0.0
    return np.asarray(values).astype(dtype.numpy)


def _side_by_side(modules: Sequence[Module]) -> Module:
    """One program compiles much sooner than a dozen."""
    parameters: list[Node] = []
    roots = []
    for module in modules:
        own = [build.parameter(n, x.shape) for n, x in enumerate(module.entry.parameters, len(parameters))]
        roots.append(inlined(module.entry, own).value)
        parameters += own
    return Module("kit", Computation("main", parameters, build.tuple_(roots)))


def _inexact(got: Array, wanted: Array) -> str:
    same = (got == wanted) | ((got != got) & (wanted != wanted))
    if same.all():
        return ""
    place = [int(n) for n in np.argwhere(~same)[0]]
    return f"at {place} a result is {got[*place]!s}, and should be {wanted[*place]!s}"


def _fault(case: KitCase, module: Module, got: Sequence[Array], wanted: Sequence[Array]) -> str:
    for x, y in zip(got, wanted):
        if (x.shape, x.dtype) != (y.shape, y.dtype):
            return f"a result is {x.dtype}{list(x.shape)}, and should be {y.dtype}{list(y.shape)}"
    if case.exact and not any(x.dtype.is_complex for x in module.entry.parameters):
        return next(filter(None, map(_inexact, got, wanted)), "")
    return "".join(results.differences(module, got, wanted)[:1]).removeprefix("check failed: ")


def judge(case: KitCase, types: Sequence[str], target: str) -> tuple[str, str]:
    modules = [parse(case.text(type)) for type in types]
    inputs = [[_values(case, parameter) for parameter in module.entry.parameters] for module in modules]
    wanted = [results.as_tuple(entry.compile(m, "reference")(*given)) for m, given in zip(modules, inputs)]
    with asking({"fresh": "yes"}):  # It is `compile` that is on trial.
        executable = entry.compile(_side_by_side(modules), target, relaxed=False)
    arguments = [x for xs in inputs for x in xs]
    copies = [x.copy() for x in arguments]
    returned = executable(*copies)
    if any(x.tobytes() != y.tobytes() for x, y in zip(arguments, copies)):
        return "wrong", "the run changed an argument"
    for x in copies:  # The results must owe nothing to the arguments' memory, or to a later run's.
        x[...] = 0
    if case.stage == "buffers":
        executable(*copies)
    got = list(results.as_tuple(returned))
    if len(got) != sum(map(len, wanted)):
        return "wrong", f"the run gave {len(got)} results, not {sum(map(len, wanted))}"
    for module, expected in zip(modules, wanted):
        if fault := _fault(case, module, [got.pop(0) for _ in expected], expected):
            return "wrong", fault
    is_split = isinstance(program_of(executable).runner, SplitRunner)
    return ("cpu", ", ".join(dict.fromkeys(executable.fallbacks))) if is_split else ("ok", "")


def _described(error: Exception) -> str:
    if isinstance(error, HlowError):
        return str(error)
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} ({place.filename}, line {place.lineno})"


def main(target: str) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What a back end prints goes to the user.
    requests = os.fdopen(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    warnings.simplefilter("ignore", FallbackWarning)
    cases = {case.name: case for case in CASES}
    for line in requests:
        name, types = json.loads(line)
        try:
            with np.errstate(all="ignore"):
                reply = judge(cases[name], types, target)
        except Exception as error:
            reply = "error", _described(error)
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
