"""What `Sandbox` and `AsyncSandbox` share: the state of a handle, and what never waits."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from . import _native
from ._types import Text
from .errors import SandboxerWarning
from .records import Identity

_H = TypeVar("_H", bound="Handle")

Creation: TypeAlias = "_native.Call[tuple[_native.Sandbox, list[str]]]"
"""A call that gives a new sandbox and its warnings."""


class Handle:
    __slots__ = ("__weakref__", "_creator", "_identity", "_inner", "_member", "_state_dir")

    _inner: _native.Sandbox
    _identity: Identity | None
    _state_dir: Path
    _creator: int | None
    _member: str | None

    def __init__(self) -> None:
        name = type(self).__name__
        raise TypeError(f"use {name}.create() or {name}.attach()")

    @classmethod
    def _wrap(
        cls: type[_H],
        native: _native.Sandbox,
        state_dir: Path,
        identity: Identity | None,
        *,
        created: bool,
    ) -> _H:
        self = object.__new__(cls)
        self._inner, self._identity, self._state_dir = native, identity, state_dir
        self._creator = os.getpid() if created else None
        self._member = None
        return self

    @classmethod
    def _attach(
        cls: type[_H], sandbox_id: str, identity: Identity | None, state_dir: Text | None
    ) -> _H:
        broker = _native.Broker(state_dir)
        native = broker.attach(sandbox_id, identity)
        return cls._wrap(native, broker.state_dir, identity, created=False)

    @property
    def id(self) -> str:
        """The sandbox's id, with which any process can attach to it."""
        return self._inner.id

    def as_member(self: _H, member: str) -> _H:
        """A handle whose requests are that member's, and are refused unless they are a driver.

        The identity's actor is the owner. Leaving a `with` block on it only lets go.
        """
        native = self._inner.as_member(member)
        theirs = self._wrap(native, self._state_dir, self._identity, created=False)
        theirs._member = member
        return theirs

    @property
    def _is_ours_to_destroy(self) -> bool:
        # A forked child leaves its parent's `with` block too.
        return self._creator == os.getpid()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self)._unpickle, (self.id, self._identity, self._state_dir, self._member)

    @classmethod
    def _unpickle(
        cls: type[_H], sandbox_id: str, identity: Identity | None, state: Path, member: str | None
    ) -> _H:
        owners = cls._attach(sandbox_id, identity, state)
        return owners if member is None else owners.as_member(member)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id}>"


def warn(messages: list[str]) -> None:
    for message in messages:
        # Past this function, `_adopt`, and `create` or `fork`, to the line that called that.
        warnings.warn(message, SandboxerWarning, stacklevel=4)


def to_json(overrides: Mapping[str, Any] | None) -> str | None:
    return None if overrides is None else json.dumps(overrides, default=_plain, allow_nan=False)


def _plain(value: object) -> object:
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"a profile cannot hold a {type(value).__name__}")
