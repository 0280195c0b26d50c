"""Builds a verified module from instructions that refer to each other by key, as in text and protos."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, cast

from hlow.errors import HlowError
from hlow.hlo import dtypes, limits, ops
from hlow.hlo.collectives import COLLECTIVES, MAX_DEVICES, devices_named
from hlow.hlo.custom_calls import FULL_TO_SHARD, SHARD_TO_FULL
from hlow.hlo.ir import Alias, Attrs, Computation, Devices, Metadata, Module, Node, post_order
from hlow.hlo.shapes import Shape, leaf_paths
from hlow.hlo.symbolic import replace_in_shape, symbols_of
from hlow.hlo.text import notation
from hlow.hlo.text.syntax import FIELDS
from hlow.hlo.verifier import check_module, check_node, check_shape, infer_shape
from hlow.readers.bounded import markers
from hlow.readers.normalise import Bounded, Written, is_supported, normalise
from hlow.readers.shards import tiles_of

Donor = tuple[int, tuple[int, ...]]  # a parameter, and the path to an array in it


class Instruction(NamedTuple):
    place: Any
    key: Any
    name: str
    opcode: str
    shape: Shape | None  # left out where the operands and attributes decide it
    operands: Sequence[Any]
    attrs: dict[str, Any]  # with keys in place of computations
    metadata: Metadata | None
    after: Sequence[Any] = ()  # control predecessors
    operand_shapes: Sequence[Shape | None] = ()
    sharding: str = ""  # in XLA's text
    bounded: Bounded | None = None  # None if its shape has no `<=` and no `?`


class Body(NamedTuple):
    name: str
    instructions: list[Instruction]
    root: Any


# An opaque value is a handle that custom calls pass to each other.
ELEMENT_TYPES = {**dtypes.BY_NAME, "opaque": dtypes.U64}

_CALLEE_FIELDS = {
    name: found
    for opcode, fields in FIELDS.items()
    for name in (opcode, f"{opcode}-start")
    if (found := [field for field in fields if field.notation in (notation.CALLEE, notation.CALLEES)])
}


class ModuleAssembler(ABC):
    """Only the computations that the entry reaches are read."""

    def __init__(self, infers_sizes: bool = True) -> None:
        self._infers_sizes = infers_sizes  # If not, the module stays at its bounds, for `bounded.inference`.
        self.devices = Devices()
        self._has_bounds = False
        self._bodies: dict[Any, Body] = {}
        self._computations: dict[Any, Computation] = {}

    @abstractmethod
    def body(self, key: Any) -> Body | None:
        """The computation with this key, if there is one."""

    @abstractmethod
    def error(self, place: Any, problem: str) -> HlowError:
        """The error for an instruction's place, or for the whole module if that is None."""

    @abstractmethod
    def describe(self, place: Any) -> str:
        """A place in a few words."""

    def module(self, name: str, entry: Any, aliases: Sequence[Alias], donors: Iterable[Donor]) -> Module:
        self._load(entry, None, [])
        self._refuse_unsupported()
        if self.devices == (1, 1):
            self.devices = self._devices_named()
        if not 0 < min(self.devices) <= self.devices.count <= MAX_DEVICES:
            raise self.error(None, f"a module must be for 1 to {MAX_DEVICES} devices")
        self._has_bounds = any(map(_has_bounds, self._instructions()))
        for key, body in self._bodies.items():
            self._computations[key] = self._computation(*body)
        main = self._computations[entry]
        module = Module(name, main, tuple(aliases), _whole_donors(main, set(donors), aliases), self.devices)
        try:
            check_module(module)
            if self._has_bounds and self._infers_sizes:
                from hlow.readers.bounded.inference import with_sizes

                module = with_sizes(module, _bounded_arguments(self._bodies[entry]))
        except HlowError as error:
            raise self.error(None, str(error)) from None
        return module

    def _load(self, key: Any, place: Any, callers: list[Any]) -> None:
        """Read a computation, and list it after those that it calls."""
        if key in callers:
            raise self.error(place, f"computation {key} calls itself")
        if len(callers) >= limits.MAX_CALL_DEPTH:
            raise self.error(place, f"calls nest more than {limits.MAX_CALL_DEPTH} deep")
        body = self.body(key)
        if body is None:
            raise self.error(place, f"there is no computation {key}")
        for instruction in body.instructions:
            for field in _CALLEE_FIELDS.get(instruction.opcode, ()):
                value = instruction.attrs[field.attr]
                for callee in value if field.notation is notation.CALLEES else [value]:
                    if callee is not None and callee not in self._bodies:
                        self._load(callee, instruction.place, [*callers, key])
        self._bodies[key] = body

    def _instructions(self) -> Iterator[Instruction]:
        return (instruction for body in self._bodies.values() for instruction in body.instructions)

    def _devices_named(self) -> Devices:
        """Old text and most protos do not say how many there are, but their collectives name them."""
        counts = [Devices()]
        for instruction in self._instructions():
            opcode = instruction.opcode.removesuffix("-start")
            try:
                if opcode in COLLECTIVES:
                    counts.append(devices_named(opcode, cast(Attrs, instruction.attrs)))
                elif instruction.attrs.get("target") == SHARD_TO_FULL and (
                    mesh := tiles_of(instruction.sharding)
                ):
                    counts.append(Devices(1, mesh.size))
            except HlowError as error:
                raise self.error(instruction.place, str(error)) from None
        return Devices(*map(max, zip(*counts)))

    def _refuse_unsupported(self) -> None:
        firsts: dict[str, Instruction] = {}
        for instruction in self._instructions():
            firsts.setdefault(instruction.opcode, instruction)
        if lacking := [first for opcode, first in firsts.items() if not is_supported(opcode)]:
            listed = ", ".join(f"{each.opcode[:60]} ({self.describe(each.place)})" for each in lacking[:50])
            raise self.error(lacking[0].place, f"unsupported op{'s' * (len(lacking) > 1)}: {listed}")

    def _computation(self, name: str, instructions: list[Instruction], root: Any) -> Computation:
        nodes: dict[Any, Node] = {}
        checked: set[Node] = set()
        parameters: dict[int, Node] = {}
        count = sum(instruction.opcode == "parameter" for instruction in instructions)
        shardings = {each.key: each.sharding for each in instructions if each.sharding}
        for instruction in self._in_order(instructions):
            if instruction.attrs.get("target") == FULL_TO_SHARD and instruction.operands:
                instruction = instruction._replace(sharding=shardings.get(instruction.operands[0], ""))
            try:
                node = self._node(instruction, [nodes[key] for key in instruction.operands], checked)
                if instruction.opcode == "parameter":
                    number = node.attrs["number"]
                    if parameters.setdefault(number, node) is not node or not 0 <= number < count:
                        raise HlowError(
                            f"the parameters of {name} must be numbered 0 to {count - 1}, once each"
                        )
            except HlowError as error:
                raise self.error(instruction.place, str(error)) from None
            nodes[instruction.key] = node
        if root not in nodes:
            raise self.error(None, f"{name} has no root")
        return Computation(name, [parameters[n] for n in range(count)], nodes[root], nodes.values())

    def _in_order(self, instructions: list[Instruction]) -> Iterator[Instruction]:
        """As written, except that an instruction that is used before its definition moves up."""
        by_key: dict[Any, Instruction] = {}
        for instruction in instructions:
            if by_key.setdefault(instruction.key, instruction) is not instruction:
                raise self.error(instruction.place, f"{instruction.key} is defined twice")
        done: set[Any] = set()
        entered: set[Any] = set()
        stack = instructions[::-1]
        while stack:
            top = stack[-1]
            if top.key in done:
                stack.pop()
            elif done.issuperset(top.operands) and done.issuperset(top.after):
                done.add(top.key)
                yield stack.pop()
            else:
                entered.add(top.key)
                for key in (*top.operands, *top.after):
                    if key not in by_key:
                        raise self.error(top.place, f"{key} is not defined in this computation")
                    if key in entered and key not in done:
                        raise self.error(
                            top.place, f"{top.name} depends on itself, through {by_key[key].name}"
                        )
                    if key not in done:
                        stack.append(by_key[key])

    def _node(self, instruction: Instruction, operands: list[Node], checked: set[Node]) -> Node:
        opcode, shape, attrs = instruction.opcode, instruction.shape, instruction.attrs
        name, metadata = instruction.name, instruction.metadata
        for operand, stated in zip(operands, instruction.operand_shapes):
            if stated is not None and stated != operand.shape:
                raise HlowError(f"operand {operand.name} is {operand.shape}, not {stated}")
        for field in _CALLEE_FIELDS.get(opcode, ()):
            value = attrs[field.attr]
            if field.notation is notation.CALLEES:
                attrs = {**attrs, field.attr: tuple(self._computations[key] for key in value)}
            else:
                attrs = {**attrs, field.attr: self._computations.get(value)}
        if shape is None and opcode in ops.BY_NAME:
            shape = infer_shape(ops.BY_NAME[opcode], operands, cast(Attrs, attrs), None)
        if shape is None:
            raise HlowError(f"{opcode} needs a shape before it")
        sharding, bounded = instruction.sharding, instruction.bounded or frozenset()
        written = Written(opcode, shape, operands, attrs, self.devices, sharding, self._has_bounds, bounded)
        node = normalise(written)
        if node is None:
            node = Node(ops.BY_NAME[opcode], shape, tuple(operands), attrs, name, metadata)
            if instruction.bounded is None:
                check_node(node)
            else:
                _check_with_open_sizes(node)
            checked.add(node)
            return node
        if node.shape != shape:
            raise HlowError(f"{opcode} gives {node.shape} here, not {shape}")
        # The declared shape carries a layout, which a bitcast may rely on.
        node = Node(node.op, shape, node.operands, node.attrs, name)
        for made in post_order([node], checked):
            check_node(made)
            made.metadata = metadata
        return node


def _has_bounds(instruction: Instruction) -> bool:
    opcode, shape = instruction.opcode, instruction.shape
    if instruction.bounded is not None or opcode == "dynamic-reshape":
        return True
    if opcode == "set-dimension-size":  # In hlow's own text it sets a symbol.
        return shape is None or not symbols_of([shape])
    return opcode == "custom-call" and instruction.attrs["target"] in markers.TARGETS


def _bounded_arguments(entry: Body) -> set[tuple[int, int, int]]:
    parameters = (each for each in entry.instructions if each.opcode == "parameter")
    return {(each.attrs["number"], *place) for each in parameters for place in each.bounded or ()}


def _check_with_open_sizes(node: Node) -> None:
    """A `?` in the result stands for whatever size the op gives."""
    check_shape(node.shape)
    inferred = infer_shape(node.op, node.operands, node.attrs, node.shape)
    if _with_open_sizes(inferred) != node.shape:
        raise HlowError(f"{node.op} gives {_with_open_sizes(inferred)} here, not {node.shape}")


def _with_open_sizes(shape: Shape) -> Shape:
    return replace_in_shape(shape, lambda _: markers.UNBOUNDED)


def _whole_donors(entry: Computation, donors: set[Donor], aliases: Sequence[Alias]) -> tuple[int, ...]:
    """A parameter counts as donated only if the caller gives up every array in it."""
    given = donors | {(alias.parameter, alias.parameter_path) for alias in aliases}
    named = {number for number, _ in donors}
    return tuple(
        number
        for number, parameter in enumerate(entry.parameters)
        if number in named and all((number, path) in given for path in leaf_paths(parameter.shape))
    )
