"""Artifacts of `jax.export`, as StableHLO text."""

from __future__ import annotations

import io
import re
from collections.abc import Sequence
from typing import Any

from hlow.errors import HlowError
from hlow.hlo import dtypes, sizes
from hlow.hlo.attributes import Dims
from hlow.hlo.shapes import ArrayShape
from hlow.readers.record import EachSize, Source

# Sums and products of sizes can always be followed. These ops may nest too deeply for that.
_NO_POLYNOMIAL = re.compile(r"stablehlo\.(?:divide|remainder|maximum|minimum) %\S+ %\S+ : tensor<i(?:32|64)>")


def deserialise(data: bytes, origin: str) -> Any:
    from hlow.readers.bytecode import decode_bytecode

    try:
        import jax.export

        exported = jax.export.deserialize(bytearray(data))
    except ImportError as error:
        raise HlowError(f"{origin} is a jax.export artifact, which needs hlow[jax]: {error}") from None
    except Exception as error:
        raise HlowError(f"{origin}: damaged jax.export artifact, or from a newer JAX: {error}") from None
    decode_bytecode(exported.mlir_module_serialized, origin)  # Damage must abort that process, not this one.
    return exported


def source_of(exported: Any, origin: str) -> Source:
    """For one platform. It takes an array for each leaf of the arguments, even those that it does not use."""
    shapes = [aval.shape for aval in exported.in_avals]
    if all(isinstance(size, int) for shape in shapes for size in shape):
        return Source("stablehlo", _as_called(exported, shapes), origin)
    text = _as_stored(exported)
    if _NO_POLYNOMIAL.search(text):
        from hlow.readers.stablehlo import read_stablehlo

        try:
            read_stablehlo(text, origin)
        except HlowError as error:
            return _for_each_size(exported, origin, str(error).partition("\n")[0])
    return Source("stablehlo", text, origin)


def _for_each_size(exported: Any, origin: str, cause: str) -> Source:
    """JAX then works out the sizes for each call, and checks their constraints."""

    def for_shapes(shapes: Sequence[Dims]) -> Source:
        return Source("stablehlo", _as_called(exported, shapes), origin)

    names = tuple(f"arg{number}" for number in range(len(exported.in_avals)))
    parameters = tuple(map(_stored_shape, exported.in_avals, names))
    results = tuple(_stored_shape(aval, f"result{n}") for n, aval in enumerate(exported.out_avals))
    advice = "export it with fixed shapes"
    return Source(
        "each-size",
        EachSize(exported.fun_name, names, parameters, results, cause, advice, for_shapes),
        origin,
    )


def _stored_shape(aval: Any, name: str) -> ArrayShape:
    """With a symbol of its own for each size that varies. A key is stored as an array of its data."""
    import jax

    dims = [x if isinstance(x, int) else sizes.symbol(f"{name}_dim{n}") for n, x in enumerate(aval.shape)]
    if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key):
        aval = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct((), aval.dtype))
        dims += aval.shape
    dtype = dtypes.PRED if aval.dtype == jax.dtypes.float0 else dtypes.from_numpy(aval.dtype)
    return ArrayShape(dtype, tuple(dims))


def _as_called(exported: Any, shapes: Sequence[Dims]) -> str:
    """With fixed shapes, the stored module leaves out the arguments that it does not use."""
    import jax
    from jax.extend.mlir import refine_polymorphic_shapes
    from jaxlib.mlir import ir

    def call(*leaves: Any) -> Any:
        args, kwargs = exported.in_tree.unflatten(leaves)
        return exported.call(*args, **kwargs)

    call.__name__ = exported.fun_name
    everywhere = None
    if exported.nr_devices > 1:  # JAX calls it only on as many devices. Each is given whole arrays.
        everywhere = jax.NamedSharding(jax.sharding.AbstractMesh((exported.nr_devices,), ("ranks",)), jax.P())
    specs = [
        jax.ShapeDtypeStruct(shape[: aval.ndim], aval.dtype, sharding=everywhere)
        for shape, aval in zip(shapes, exported.in_avals)
    ]
    try:
        with jax.enable_x64(True):  # or else 64-bit arguments would narrow
            traced = jax.jit(call, keep_unused=True).trace(*specs)
            lowered = traced.lower(lowering_platforms=(_platform(exported),))
        module, code = lowered.compiler_ir(), io.BytesIO()
        if exported.uses_global_constants:
            module.operation.write_bytecode(code)
            module = ir.Module.parse(
                refine_polymorphic_shapes(code.getvalue(), True, True, True), module.context
            )
    except (ValueError, TypeError, NotImplementedError, RuntimeError) as error:
        raise HlowError(
            f"cannot compile {exported.fun_name}: {' '.join(str(error).split())[:1000]}"
        ) from None
    return module.operation.get_asm(enable_debug_info=True)


def _as_stored(exported: Any) -> str:
    """Its assertions tell the reader all that JAX knows of the sizes."""
    from jax.extend.mlir import deserialize_portable_artifact
    from jax.interpreters.mlir import make_ir_context

    with make_ir_context() as context:
        module = deserialize_portable_artifact(exported.mlir_module_serialized, context)
        if len(exported.platforms) > 1:
            _fix_platform(module, exported.platforms.index(_platform(exported)))
        return module.operation.get_asm(enable_debug_info=True)


def _platform(exported: Any) -> str:
    return "cpu" if "cpu" in exported.platforms else exported.platforms[0]


def _fix_platform(module: Any, index: int) -> None:
    """An artifact for several platforms takes the number of one as its first argument."""
    from jaxlib.mlir import ir
    from jaxlib.mlir.dialects import stablehlo

    main: Any = ir.SymbolTable(module.operation)["main"]
    argument = main.entry_block.arguments[0]
    number = ir.IntegerAttr.get(argument.type.element_type, index)
    with ir.Location.unknown(), ir.InsertionPoint.at_block_begin(main.entry_block):
        argument.replace_all_uses_with(
            stablehlo.constant(ir.DenseElementsAttr.get_splat(argument.type, number))
        )
    main.entry_block.erase_argument(0)
    signature = ir.FunctionType.get(main.type.inputs[1:], main.type.results)
    main.attributes["function_type"] = ir.TypeAttr.get(signature)
    main.attributes["arg_attrs"] = ir.ArrayAttr.get(list(main.attributes["arg_attrs"])[1:])
