"""How an awaited class borrows the methods of its blocking twin.

A method is written once, in the blocking class. It starts a native call and ends by returning what
`self._wait`, `self._wait_for_change` or `self._then` gives. In a `Blocking` class that is the
result. In an `Awaiting` class it is a coroutine, which the wrapper from `awaited` awaits.
"""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, TypeVar

from ._waiting import await_, await_change, wait, wait_for_change

_P = ParamSpec("_P")
_T = TypeVar("_T")
_U = TypeVar("_U")


class Blocking:
    __slots__ = ()

    _wait = staticmethod(wait)
    _wait_for_change = staticmethod(wait_for_change)

    @staticmethod
    def _then(result: _T, convert: Callable[[_T], _U]) -> _U:
        return convert(result)


class Awaiting:
    __slots__ = ()

    _wait = staticmethod(await_)
    _wait_for_change = staticmethod(await_change)

    @staticmethod
    async def _then(result: Awaitable[_T], convert: Callable[[_T], _U]) -> _U:
        return convert(await result)


def awaited(
    method: Callable[Concatenate[Any, _P], _T],
) -> Callable[Concatenate[Any, _P], Coroutine[Any, Any, _T]]:
    """The `async` form of a blocking method, with its parameters and its docstring."""
    return awaited_as(method, lambda result: result)


def awaited_as(
    method: Callable[Concatenate[Any, _P], _T], convert: Callable[[_T], _U]
) -> Callable[Concatenate[Any, _P], Coroutine[Any, Any, _U]]:
    """`awaited`, for a method whose result has an awaited twin of its own."""
    start: Callable[..., Any] = method

    @functools.wraps(method)
    async def twin(self: Any, /, *args: _P.args, **kwargs: _P.kwargs) -> _U:
        return convert(await start(self, *args, **kwargs))

    twin.__qualname__ = f"Async{method.__qualname__}"
    return twin
