"""What an awaited method gives whose result `async with` can take."""

from __future__ import annotations

import functools
from collections.abc import Callable, Coroutine, Generator
from contextlib import AbstractAsyncContextManager
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

_P = ParamSpec("_P")
_H = TypeVar("_H", bound=AbstractAsyncContextManager[Any])


class Opening(Coroutine[Any, Any, _H]):
    """A coroutine that gives a handle, and that `async with` can also take directly."""

    __slots__ = ("_coroutine", "_handle")

    def __init__(self, coroutine: Coroutine[Any, Any, _H]) -> None:
        self._coroutine = coroutine

    def __await__(self) -> Generator[Any, None, _H]:
        return self._coroutine.__await__()

    def send(self, value: Any, /) -> Any:
        return self._coroutine.send(value)

    def throw(self, *exception: Any) -> Any:
        return self._coroutine.throw(*exception)

    def close(self) -> None:
        self._coroutine.close()

    async def __aenter__(self) -> _H:
        self._handle = await self._coroutine
        return self._handle

    async def __aexit__(self, *exception: Any) -> None:
        await self._handle.__aexit__(*exception)


def opening(
    method: Callable[Concatenate[Any, _P], Any], _gives: Callable[[], type[_H]]
) -> Callable[Concatenate[Any, _P], Opening[_H]]:
    """`awaited`, for a method that makes a handle. `_gives` tells a type checker its class."""

    async def start(*args: Any, **kwargs: Any) -> Any:
        return await method(*args, **kwargs)

    @functools.wraps(method)
    def twin(self: Any, /, *args: _P.args, **kwargs: _P.kwargs) -> Opening[_H]:
        return Opening(start(self, *args, **kwargs))

    return twin


def opening_classmethod(
    method: Callable[_P, Any], gives: Callable[[], type[_H]]
) -> staticmethod[_P, Opening[_H]]:
    """`opening`, for a class method. To a type checker, `cls` is already bound."""
    twin = opening(cast(Any, method).__func__, gives)
    return cast("staticmethod[_P, Opening[_H]]", classmethod(twin))
