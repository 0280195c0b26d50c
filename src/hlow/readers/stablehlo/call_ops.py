"""Handlers of calls, custom calls, and the sharding annotations that change nothing."""

from __future__ import annotations

import re
from dataclasses import replace

from hlow.hlo import build, ops
from hlow.hlo.attributes import API_VERSIONS
from hlow.hlo.custom_calls import ANNOTATIONS, FULL_TO_SHARD, SHARD_BORDERS, SHARD_TO_FULL
from hlow.hlo.inference.arrays import require
from hlow.hlo.ir import Alias, Node
from hlow.hlo.shapes import ArrayShape, Shape, TupleShape, subshape
from hlow.readers.shards import across_border
from hlow.readers.stablehlo.attributes import Attributes, as_integers
from hlow.readers.stablehlo.dynamic_calls import DYNAMIC_TARGETS, take_shape_operands
from hlow.readers.stablehlo.functions import call, function_named
from hlow.readers.stablehlo.open_sizes import is_open
from hlow.readers.stablehlo.syntax import RNG_STATE
from hlow.readers.stablehlo.translate import HANDLERS, OpSite, checked, handles

_FFI_FUNCTIONS = {"cpu_lgamma_ffi": "chlo.lgamma", "cpu_digamma_ffi": "chlo.digamma"}
# JAX writes each half of an asynchronous collective as a custom call. For several devices, XLA rewrites them.
_COLLECTIVE_HALF = re.compile(
    r"(all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)-(start|done)"
)


def _as_op(site: OpSite, name: str, attrs: Attributes) -> Node | list[Node] | None:
    """Exporters wrap an op that StableHLO lacks in a composite or a custom call of the op's name."""
    dialect, _, op_name = name.partition(".")
    key = op_name if op_name == RNG_STATE else f"chlo.{op_name}"
    handler = HANDLERS.get(key) if dialect in ("chlo", "mhlo") else None
    if handler is None or op_name in ("scan", "ragged_dot"):
        return None
    site.attrs = attrs
    return handler(site)


@handles("call")
def _call(site: OpSite) -> Node:
    return call(site, "callee", "0")


@handles("composite")
def _composite(site: OpSite) -> Node | list[Node]:
    attrs = site.attrs
    decomposed = call(site, "decomposition")
    return _as_op(site, attrs.string("name", "0"), attrs.record("composite_attributes")) or decomposed


def _layouts(site: OpSite, key: str, shapes: list[Shape]) -> list[tuple[int, ...]]:
    layouts = [as_integers(layout, key) for layout in site.attrs.items_of(key)]
    require(len(layouts) == len(shapes), f"'{key}' must list {len(shapes)} layouts")
    for layout, shape in zip(layouts, shapes):
        fits = isinstance(shape, ArrayShape) and sorted(layout) == list(range(shape.rank))
        require(fits, f"{list(layout)} is not a layout of {shape}")
    return layouts


def _shape_with_layouts(site: OpSite) -> Shape:
    shape = site.shape
    if "result_layouts" not in site.attrs:
        return shape
    parts: list[Shape] = list(shape.elements) if isinstance(shape, TupleShape) else [shape]
    layouts = _layouts(site, "result_layouts", parts)
    arrays = [replace(part, layout=at) for part, at in zip(parts, layouts) if isinstance(part, ArrayShape)]
    return TupleShape(tuple(arrays)) if isinstance(shape, TupleShape) else arrays[0]


def _config_and_api_version(attrs: Attributes) -> tuple[str, str]:
    for key in ("mhlo.backend_config", "backend_config"):
        if isinstance(attrs.get(key), Attributes):
            return attrs[key].text, "API_VERSION_TYPED_FFI"
    version = attrs.integer("api_version", default=1)
    require(0 <= version < len(API_VERSIONS), f"API version {version} is unknown")
    return attrs.string("backend_config", default=""), API_VERSIONS[version]


def _keeps_shapes(site: OpSite) -> bool:
    shapes = [operand.shape for operand in site.operands]
    return shapes == site.types or site.context.allows(shapes, site.types)


def _annotated(site: OpSite, target: str) -> list[Node] | None:
    """None if it splits or joins shards in a way that hlow cannot follow. Only running it is then refused."""
    block, own = site.block, str(site.attrs.get("mhlo.sharding", ""))
    block.shardings.update(dict.fromkeys(site.operation.results, own))
    if target not in SHARD_BORDERS or _keeps_shapes(site):
        return site.operands
    if target not in (FULL_TO_SHARD, SHARD_TO_FULL):
        return None
    (x,) = site.arrays(1)
    sharding = own if target == SHARD_TO_FULL else block.shardings.get(site.operation.operands[0], "")
    crossed = across_border(target, x, site.result, sharding, site.context.devices)
    return [crossed] if crossed else None


def _collective_on_one_device(site: OpSite) -> Node:
    (x,) = site.arrays(1)
    require(_keeps_shapes(site), "it names other devices, but the module has one")
    config = site.attrs.record("mhlo.frontend_attributes").string("async_collective_config", default="")
    sends_nothing = re.search(r'"permutation":\s*\[\s*\]', config)
    return build.full_like(x, 0) if sends_nothing else x


@handles("custom_call")
def _custom_call(site: OpSite) -> Node | list[Node]:
    attrs = site.attrs
    target = attrs.string("call_target_name", "0")
    if "indices_of_shape_operands" in attrs:
        attrs = take_shape_operands(site)
    if target in DYNAMIC_TARGETS:
        return DYNAMIC_TARGETS[target](site)
    if target == "stablehlo.dynamic_approx_top_k":  # The results' shapes tell its last operand, k.
        target, site.operands = "ApproxTopK", site.operands[:-1]
    if site.context.devices.count == 1 and _COLLECTIVE_HALF.fullmatch(target):
        return _collective_on_one_device(site)
    if target in ANNOTATIONS and (annotated := _annotated(site, target)) is not None:
        return annotated
    if unwrapped := _as_op(site, _FFI_FUNCTIONS.get(target, target), attrs.record("mhlo.attributes")):
        return unwrapped
    config, api_version = _config_and_api_version(attrs)
    layouts = None
    if "operand_layouts" in attrs:
        layouts = tuple(_layouts(site, "operand_layouts", [operand.shape for operand in site.operands]))
    aliases = [
        Alias(
            alias.integers("output_tuple_indices", default=()),
            alias.integer("operand_index", default=0),
            alias.integers("operand_tuple_indices", default=()),
        )
        for alias in attrs.records("output_operand_aliases")
    ]
    if sizing := site.context.sizing:
        for path, number, inner_path in aliases:
            result = subshape(site.shape, path)
            if result and not is_open(result) and not inner_path and 0 <= number < len(site.operands):
                site.operands[number] = sizing.with_shape(site.operands[number], result)
    return checked(
        ops.CUSTOM_CALL,
        _shape_with_layouts(site),
        *site.operands,
        target=target,
        backend_config=config,
        api_version=api_version,
        has_side_effect=attrs.flag("has_side_effect"),
        operand_layouts=layouts,
        output_aliases=tuple(aliases),
        called_computations=tuple(
            function_named(site, name) for name in attrs.items_of("called_computations")
        ),
    )


@handles("sdy.sharding_constraint", "sdy.reshard", "sdy.propagation_barrier", "sdy.data_flow_edge")
@handles("sdy.all_gather", "sdy.all_slice", "sdy.all_to_all", "sdy.collective_permute")
@handles("async_done", "domain")
def _unchanged(site: OpSite) -> list[Node]:
    require(_keeps_shapes(site), "it splits or joins shards, which hlow does only for a manual computation")
    return site.operands


@handles("sdy.sharding_group")
def _sharding_group(site: OpSite) -> list[Node]:
    return site.operands if site.types else []
