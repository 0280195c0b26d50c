"""Writes an HloModuleProto that XLA reads."""

from __future__ import annotations

import itertools
from typing import Any

from hlow.errors import HlowError
from hlow.hlo import dtypes, limits, ops
from hlow.hlo.ir import Computation, Devices, Module, Node
from hlow.hlo.text import notation
from hlow.hlo.text.printer import Names, constrained_operands, donated
from hlow.hlo.text.syntax import field_values, xla_opcode
from hlow.readers.proto import opaque
from hlow.readers.proto.schema import message_class
from hlow.readers.proto.values import valid_text, write_field, write_literal, write_row, write_shape

_MAY_ALIAS = 1


def write_proto(module: Module, *, as_hlo_proto: bool = False) -> bytes:
    """The module as an HloModuleProto, or wrapped in an HloProto."""
    if sum(node.array.nbytes for node in module.nodes if node.op is ops.CONSTANT) >= limits.MAX_SOURCE_BYTES:
        raise HlowError(f"the constants of {module.name} exceed the 2 GiB that a proto can hold")
    wrapper = message_class("Hlo")()
    message = wrapper.hlo_module
    message.name = Names().unique(module.name)
    writer = _Writer()
    for computation in module.computations:
        writer.computation(message.computations.add(), computation)
    entry = message.computations[-1]
    message.entry_computation_name, message.entry_computation_id = entry.name, entry.id
    message.host_program_shape.CopyFrom(entry.program_shape)
    for alias in module.aliases:
        write_row(message.input_output_alias.entries.add(), (*alias, _MAY_ALIAS))
    for donor in donated(module):
        write_row(message.buffer_donor.entries.add(), donor)
    if module.devices.count > 1:
        _assign_devices(message.device_assignment, module.devices)
    return (wrapper if as_hlo_proto else message).SerializeToString()


def _assign_devices(message: Any, devices: Devices) -> None:
    """A proto has no other place for the number of devices. Each partition lists its replicas' ranks."""
    message.replica_count, message.computation_count = devices
    for partition in range(devices.partitions):
        message.computation_devices.add(replica_ids=range(partition, devices.count, devices.partitions))


class _Writer:
    def __init__(self) -> None:
        self.computation_names, self.node_names = Names(), Names()
        self.callees: dict[Computation, int] = {}
        self.next_id = itertools.count(1)

    def computation(self, message: Any, computation: Computation) -> None:
        message.name = self.computation_names.unique(computation.name)
        message.id = self.callees[computation] = len(self.callees) + 1
        ids = dict(zip(computation.nodes, self.next_id))
        earlier_effect = dict(zip(computation.effects[1:], computation.effects))
        for node in computation.nodes:
            name = self.node_names.unique(node.name or node.op.name)
            instruction = message.instructions.add(name=name, opcode=xla_opcode(node), id=ids[node])
            instruction.operand_ids.extend([ids[operand] for operand in node.operands])
            write_shape(instruction.shape, node.shape)
            self._attributes(instruction, node)
            if node in earlier_effect:
                instruction.control_predecessor_ids.append(ids[earlier_effect[node]])
            if node.metadata:
                *texts, line = node.metadata
                write_row(instruction.metadata, (*map(valid_text, texts), line))
            if node.op is ops.PARAMETER:
                write_shape(message.program_shape.parameters.add(), node.shape)
                message.program_shape.parameter_names.append(name)
        message.root_id = ids[computation.root]
        write_shape(message.program_shape.result, computation.root.shape)

    def _attributes(self, message: Any, node: Node) -> None:
        for field, value in field_values(node):
            if field.notation is notation.CALLEES:
                message.called_computation_ids.extend([self.callees[callee] for callee in value])
            elif field.notation is not notation.CALLEE:
                write_field(message, field, value)
            elif value is not None:
                message.called_computation_ids.append(self.callees[value])
        if node.op is ops.PARAMETER:
            message.parameter_number = node.attrs["number"]
        elif node.op is ops.CONSTANT and node.dtype is dtypes.TOKEN:
            message.opcode = ops.AFTER_ALL.name
        elif node.op is ops.CONSTANT and node.attrs["value"] is not None:
            write_literal(message.literal, node.value, node.array)
        elif node.op is ops.TOPK:
            message.is_stable = True
        elif node.op is ops.MAP:
            message.dimensions.extend(range(node.rank))
        elif ops.OPAQUE in node.op.traits:
            opaque.write_attributes(message, node)
        elif node.attrs.get("operand_layouts") is not None:
            message.constrain_layout = True
            for shape in constrained_operands(node):
                write_shape(message.operand_shapes_with_layout.add(), shape)
