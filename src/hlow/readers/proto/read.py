"""Reads an HloModuleProto, or the one inside an HloProto."""

from __future__ import annotations

from typing import Any

from google.protobuf.message import DecodeError

from hlow.errors import HlowError
from hlow.hlo import ops
from hlow.hlo.ir import Alias, Devices, Metadata, Module
from hlow.hlo.shapes import ArrayShape, Shape
from hlow.hlo.text import notation
from hlow.hlo.text.syntax import Spelling, read_attrs, wrapped_opcode
from hlow.readers import dot_algorithms
from hlow.readers.assembly import Body, Instruction, ModuleAssembler
from hlow.readers.bounded import markers
from hlow.readers.normalise import Bounded
from hlow.readers.proto import opaque
from hlow.readers.proto.schema import PADDING_SAME, message_class
from hlow.readers.proto.values import read_bounded, read_field, read_literal, read_row, read_shape

# The upper half of an instruction's id may name its computation.
_LOCAL_ID = 0xFFFFFFFF


def read_proto(data: bytes, origin: str = "<bytes>", infers_sizes: bool = True) -> Module:
    for name in ("Hlo", "Module"):
        try:
            message = message_class(name).FromString(data)
        except DecodeError:
            continue
        module = message.hlo_module if name == "Hlo" else message
        if module.computations:
            return _ProtoReader(module, origin, infers_sizes).read()
    raise HlowError(f"{origin}: not an HloModuleProto or an HloProto, or one that is damaged or cut short")


def _at(rows: Any, number: int) -> Any:
    """The tables of stack frames count from 1."""
    return rows[number - 1] if 0 < number <= len(rows) else None


def _tiles(sharding: Any) -> str:
    """XLA's text for a sharding, as far as it says which device holds which tile."""
    counts, listed, dims, order = (",".join(map(str, numbers)) for numbers in read_row(sharding))
    devices = listed or f"<=[{dims}]" + f"T({order})" * bool(order)
    return f"{{devices=[{counts}]{devices}}}"


class _ProtoReader(ModuleAssembler):
    def __init__(self, message: Any, origin: str, infers_sizes: bool) -> None:
        super().__init__(infers_sizes)
        self.message, self.origin = message, origin
        self.by_id = {computation.id: computation for computation in message.computations}
        self.shapes: dict[bytes, tuple[Shape, Bounded | None]] = {}

    def read(self) -> Module:
        message = self.message
        if len(self.by_id) != len(message.computations):
            raise self.error(None, "two computations have one id")
        assignment = message.device_assignment
        self.devices = Devices(assignment.replica_count or 1, assignment.computation_count or 1)
        aliases = [Alias(*read_row(entry)[:3]) for entry in message.input_output_alias.entries]
        donors = [(number, path) for number, path in map(read_row, message.buffer_donor.entries)]
        return self.module(message.name or "module", message.entry_computation_id, aliases, donors)

    def error(self, place: Any, problem: str) -> HlowError:
        return HlowError(f"{self.origin}: {self.describe(place) + ': ' if place else ''}{problem}")

    def describe(self, place: Any) -> str:
        computation, instruction = place
        return f"%{instruction[:100]} in {computation[:100]}"

    def body(self, key: Any) -> Body | None:
        if key not in self.by_id:
            return None
        computation, instructions = self.by_id[key], []
        for message in computation.instructions:
            place = computation.name, message.name
            try:
                instructions.append(self._instruction(place, message))
            except HlowError as error:
                raise self.error(place, str(error)) from None
        return Body(computation.name, instructions, computation.root_id & _LOCAL_ID)

    def _instruction(self, place: Any, message: Any) -> Instruction:
        encoded = message.shape.SerializeToString()
        if encoded not in self.shapes:
            self.shapes[encoded] = read_shape(message.shape), read_bounded(message.shape)
        shape, bounded = self.shapes[encoded]
        return Instruction(
            place,
            message.id & _LOCAL_ID,
            message.name,
            message.opcode,
            shape,
            [number & _LOCAL_ID for number in message.operand_ids],
            self._attrs(message, shape),
            self._metadata(message.metadata),
            [number & _LOCAL_ID for number in message.control_predecessor_ids],
            sharding=_tiles(message.sharding) if message.HasField("sharding") else "",
            bounded=bounded,
        )

    def _attrs(self, message: Any, shape: Shape) -> dict[str, Any]:
        opcode = wrapped_opcode(message.opcode)
        if opcode == "parameter":
            return {"number": message.parameter_number}
        if opcode == "constant":
            if message.HasField("literal") or not isinstance(shape, ArrayShape):
                return {"value": read_literal(message.literal, shape)}
            return {"value": None}
        callees = iter(message.called_computation_ids)

        def value_of(field: Spelling) -> Any:
            if field.notation is notation.CALLEE:
                return next(callees, field.absent)
            if field.key == "backend_config" and message.HasField("backend_config_payload"):
                return self._payload(message.backend_config_payload)
            if field.attr == "total_order" and message.comparison_order:
                return message.comparison_order == "TOTAL"
            return read_field(message, field)

        attrs = read_attrs(opcode, value_of)
        attrs |= dot_algorithms.hlo_attrs(opcode, message.precision_config.algorithm)
        if opcode == "custom-call":
            layouts = tuple(
                each.minor_to_major if isinstance(each, ArrayShape) else ()
                for each in map(read_shape, message.operand_shapes_with_layout)
            )
            attrs["operand_layouts"] = layouts if message.constrain_layout else None
            attrs |= markers.window_attrs(attrs["target"], value_of, message.padding_type == PADDING_SAME)
        elif opcode in ops.BY_NAME and ops.OPAQUE in ops.BY_NAME[opcode].traits:
            attrs["attributes"] = opaque.read_attributes(message)
        return attrs

    def _payload(self, payload: Any) -> str:
        """A config is either in place or in the module's table."""
        data = payload.value or _at(self.message.payloads, payload.id + 1)
        if data is None and payload.id:
            raise HlowError(f"there is no payload {payload.id}")
        return notation.from_bytes(data or b"")

    def _metadata(self, message: Any) -> Metadata | None:
        file, line = message.source_file, message.source_line
        index = self.message.stack_frame_index
        frame = _at(index.stack_frames, message.stack_frame_id) if message.stack_frame_id else None
        if not file and frame and (location := _at(index.file_locations, frame.file_location_id)):
            file, line = _at(index.file_names, location.file_name_id) or "", location.line
        metadata = Metadata(message.op_name, message.op_type, file, line if 0 < line < 2**31 else 0)
        return metadata if any(metadata) else None
