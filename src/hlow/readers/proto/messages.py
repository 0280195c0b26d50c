"""Classes for protobuf messages, from a short declaration of the fields that we use."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory


class Messages:
    """Each field is `name=number:type`. The type is int64 unless given, and `*` makes it repeated.

    With `writes_zeros`, a field that is set to zero is written, as the member of a `oneof` must be.
    """

    def __init__(self, declarations: Mapping[str, str], writes_zeros: bool = False) -> None:
        self._declarations, self._syntax = declarations, "proto2" if writes_zeros else "proto3"

    def __getitem__(self, name: str) -> Any:
        return message_factory.GetMessageClass(self._pool.FindMessageTypeByName(f"hlow.{name}"))

    @cached_property
    def _pool(self) -> descriptor_pool.DescriptorPool:
        file = descriptor_pb2.FileDescriptorProto(name="hlow.proto", package="hlow", syntax=self._syntax)
        for name, fields in self._declarations.items():
            message = file.message_type.add(name=name)
            for text in fields.split():
                field_name, _, rest = text.partition("=")
                number, _, kind = rest.partition(":")
                field = message.field.add(name=field_name, number=int(number))
                field.label = field.LABEL_REPEATED if kind.startswith("*") else field.LABEL_OPTIONAL
                kind = kind.lstrip("*") or "int64"
                if kind in self._declarations:
                    field.type, field.type_name = field.TYPE_MESSAGE, f".hlow.{kind}"
                else:
                    field.type = getattr(field, f"TYPE_{kind.upper()}")
        pool = descriptor_pool.DescriptorPool()
        pool.Add(file)
        return pool
