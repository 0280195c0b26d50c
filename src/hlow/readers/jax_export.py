"""Artifacts of `jax.export`, as StableHLO text."""

from __future__ import annotations

import io
from typing import Any

from hlow.errors import HlowError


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


def stablehlo_of(exported: Any) -> str:
    """For one platform. It takes an array for each leaf of the arguments, even those that it does not use."""
    is_static = all(isinstance(size, int) for aval in exported.in_avals for size in aval.shape)
    return _as_called(exported) if is_static else _as_stored(exported)


def _as_called(exported: Any) -> str:
    """With fixed shapes, the stored module leaves out the arguments that it does not use."""
    import jax
    from jax.extend.mlir import refine_polymorphic_shapes
    from jaxlib.mlir import ir

    def call(*leaves: Any) -> Any:
        args, kwargs = exported.in_tree.unflatten(leaves)
        return exported.call(*args, **kwargs)

    call.__name__ = exported.fun_name
    specs = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in exported.in_avals]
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
