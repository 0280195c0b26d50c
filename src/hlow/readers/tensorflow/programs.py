"""From concrete functions to sources."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from hlow.errors import HlowError
from hlow.hlo import sizes
from hlow.hlo.attributes import Dims
from hlow.hlo.ir import Module
from hlow.hlo.shapes import ArrayShape, leaves
from hlow.hlo.sizes import NeedsFixedSize
from hlow.readers.record import EachSize, Source
from hlow.readers.saved_form import write_saved_form
from hlow.readers.tensorflow import any_size
from hlow.readers.tensorflow.bridge import Traced, how_to_give_a_shape, lowered, traced
from hlow.readers.tensorflow.models import Loaded
from hlow.readers.tensorflow.variables import Captures, Snapshot, updated_by

Shapes = Mapping[str, Sequence[int | None]]

_SAMPLE_SIZES = (any_size.FIRST_BOUND, 720, 1)  # A model may need its sizes to be divisible, or small.


class _Function(NamedTuple):
    model: Traced
    module: Module
    # Why the module is only a sample, which tells the types, the ranks and the variables that are updated.
    needs_fixed_sizes: str = ""


def source_of(loaded: Loaded, origin: str, shapes: Shapes, is_live: bool) -> Source:
    """Live variables are read on each call and assigned after it. Others are weights and state."""
    models = {
        name: traced(function, name or loaded.name, origin, shapes, loaded.owner)
        for name, function in loaded.functions.items()
    }
    arguments = dict.fromkeys(name for model in models.values() for name in model.names)
    if unknown := [name for name in shapes if name not in arguments]:
        raise HlowError(f"{origin} has no argument {unknown[0]!r}: it has {', '.join(arguments) or 'none'}")
    functions = {name: _function(model) for name, model in models.items()}
    updated = [x for model, module, _ in functions.values() for x in updated_by(model, module)]
    if is_live and models[""].captures:
        captures = Captures(models[""], updated, partial(_source, functions[""]))
        return _source(functions[""], None)._replace(captures=captures)
    snapshot = Snapshot((x for model in models.values() for x in model.captures), updated)
    sources = {name: _source(function, snapshot) for name, function in functions.items()}
    return sources[""] if "" in sources else Source("functions", sources, origin)


def _function(model: Traced) -> _Function:
    if not any_size.size_names(model):
        return _Function(model, lowered(model, any_size.filled(model, 0)))
    errors = []
    for size in _SAMPLE_SIZES:
        try:
            sample = lowered(model, any_size.filled(model, size))
            break
        except HlowError as error:
            errors.append(f"{error} (That was with {size} for each size that varies.)")
    else:
        raise HlowError(errors[0])
    try:
        return _Function(model, any_size.for_any_size(model, sample))
    except NeedsFixedSize as error:
        return _Function(model, sample, str(error))


def _source(function: _Function, snapshot: Snapshot | None) -> Source:
    model, module, cause = function
    state = snapshot.state_of(model) if snapshot else ()

    def finished(module: Module) -> Source:
        text, constants = write_saved_form(snapshot.bound(model, module) if snapshot else module)
        return Source("saved", text, model.origin, constants, state=state)

    def for_shapes(shapes: Sequence[Dims]) -> Source:
        exact = lowered(model, shapes[: len(model.names)])
        if exact.aliases != module.aliases:
            raise HlowError(f"{model.origin}: which variables the function updates depends on the sizes")
        return finished(exact)

    if not cause:
        return finished(module)
    entry = (snapshot.bound(model, module) if snapshot else module).entry
    names = any_size.size_names(model)
    parameters = tuple(
        _with_symbols(x.array, [names.get((n, axis)) for axis in range(x.rank)])
        for n, x in enumerate(entry.parameters)
    )
    results = leaves(entry.root.shape)
    for n, tensor in enumerate(model.function.outputs):
        dims = tensor.shape if tensor.shape.rank == results[n].rank else [None] * results[n].rank
        results[n] = _with_symbols(
            results[n], [f"result{n}_dim{axis}" if size is None else None for axis, size in enumerate(dims)]
        )
    first = next(iter(names))[0]
    advice = how_to_give_a_shape(model.names[first], any_size.filled(model, 8)[first])
    signature = model.name, tuple(x.name for x in entry.parameters), parameters, tuple(results)
    return Source("each-size", EachSize(*signature, cause, advice, for_shapes), model.origin, state=state)


def _with_symbols(shape: ArrayShape, names: Sequence[str | None]) -> ArrayShape:
    return ArrayShape(
        shape.dtype, tuple(sizes.symbol(name) if name else size for name, size in zip(names, shape.dims))
    )
