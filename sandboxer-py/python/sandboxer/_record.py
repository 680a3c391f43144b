"""The base of the records, which maps their fields to and from JSON by their annotations."""

from __future__ import annotations

import dataclasses
import functools
import json
import re
import types
import typing
from datetime import datetime, timezone
from typing import Any, ClassVar

from . import errors


class Record:
    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]

    def to_dict(self) -> dict[str, Any]:
        """The record as it is in JSON, in every other interface."""
        return {name: _to_json(value) for name, value in self._fields().items()}

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in self._fields().items())
        return f"{type(self).__name__}({fields})"

    def _fields(self) -> dict[str, Any]:
        """As in JSON, a field that has a default is left out while it is empty or false."""
        return {
            field.name: value
            for field in dataclasses.fields(self)
            if ((value := getattr(self, field.name)) not in (None, []) and value is not False)
            or field.default is field.default_factory is dataclasses.MISSING
        }

    @classmethod
    def _from_json(cls, text: str) -> Any:
        return _from_json(cls, json.loads(text))


def _to_json(value: Any) -> Any:
    if isinstance(value, Record | errors.SandboxerError):
        return value.to_dict()
    if isinstance(value, list):
        return [_to_json(item) for item in value]
    if isinstance(value, datetime):
        return value.isoformat().replace("+00:00", "Z")
    return value


def _from_json(kind: Any, value: Any) -> Any:
    """`kind` is the type of `value`, or of its items."""
    if isinstance(value, list):
        return [_from_json(kind, item) for item in value]
    if value is None or kind in (str, int, bool):
        return value
    if kind is datetime:
        # Before 3.11, `fromisoformat` takes no `Z`, and only 3 or 6 digits of a second.
        whole, fraction = re.split(r"[.Z]", value)[:2]
        microsecond = int(fraction[:6].ljust(6, "0"))
        return datetime.fromisoformat(whole).replace(microsecond=microsecond, tzinfo=timezone.utc)
    if kind is errors.SandboxerError:
        return errors._from_parts(**value)
    if issubclass(kind, Record):
        kinds = _field_kinds(kind)
        return kind(**{name: _from_json(kinds[name], item) for name, item in value.items()})
    return value


@functools.cache
def _field_kinds(record: Any) -> dict[str, Any]:
    def core(hint: Any) -> Any:
        is_wrapper = typing.get_origin(hint) in (list, types.UnionType, typing.Union)
        return core(typing.get_args(hint)[0]) if is_wrapper else hint

    return {name: core(hint) for name, hint in typing.get_type_hints(record).items()}
