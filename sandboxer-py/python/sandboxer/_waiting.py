"""Waiting for a call, from a thread or from a task.

The waiting is done here and not in Rust, so that the GIL, signals and cancellation work as they do
for any other I/O. Callbacks and log handlers run in the thread or task that waits.
"""

from __future__ import annotations

import logging
import select
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, TypeVar

from . import _native

if TYPE_CHECKING:
    import asyncio

_T = TypeVar("_T")

Callbacks = tuple[Callable[[bytes], object] | None, Callable[[bytes], object] | None]

# A signal that the kernel gave to another thread does not interrupt this one's wait.
_TICK_MS = 100
# How long a Ctrl-C waits for the work to be undone. What is left goes on in the background.
_INTERRUPT_GRACE = 0.25

_logger = logging.getLogger("sandboxer")
_logger.addHandler(logging.NullHandler())


def _pass_on_log() -> None:
    for level, text in _native.take_log(_logger.getEffectiveLevel()):
        _logger.log(level, "%s", text)


def wait(
    call: _native.Call[_T], callbacks: Callbacks = (None, None), grace: float = _INTERRUPT_GRACE
) -> _T:
    """Blocks until `call` has a result. Any exception on the way cancels it."""
    news = select.poll()
    try:
        news.register(call.fileno(), select.POLLIN)
        _pass_on_log()
        finished = False
        while not finished:
            news.poll(_TICK_MS)
            output, finished, _ = call.poll()
            _pass_on_log()
            for stream, data in output:
                if callback := callbacks[stream]:
                    callback(data)
    except BaseException as error:
        call.cancel()
        longest = float("inf") if isinstance(error, Exception) else grace
        deadline = time.monotonic() + longest
        while not call.poll()[2] and time.monotonic() < deadline:
            news.poll(_TICK_MS)
        raise
    return call.result()


def wait_for_change(call: _native.Call[_T]) -> _T:
    """As `wait`, but the first Ctrl-C is raised only once the change has been made or not."""
    return wait(call, grace=float("inf"))


async def await_change(call: _native.Call[_T]) -> _T:
    """As `await_`. If the change was made in spite of a cancel, its result is returned.

    The task is then cancelled at its next `await`, unless the cancel has been withdrawn by then, as
    a timeout around this call withdraws its own.
    """
    import asyncio

    if trio := _running_trio():
        try:
            return await await_(call)
        except trio.Cancelled:
            # Its scope stays cancelled, and raises this again at the next `await`.
            if not call.has_succeeded():
                raise
            return call.result()
    try:
        return await await_(call)
    except asyncio.CancelledError:
        task = asyncio.current_task()
        if task is None or not call.has_succeeded():
            raise
        task.get_loop().call_soon(_cancel_again, task)
        return call.result()


def _cancel_again(task: asyncio.Task[Any]) -> None:
    if sys.version_info < (3, 11):
        task.cancel()
    elif task.cancelling() and task.cancel():
        # It is the same request, and must not be counted twice.
        task.uncancel()


async def await_(call: _native.Call[_T], callbacks: Callbacks = (None, None)) -> _T:
    """As `wait`, for a task. A cancelled task goes on only once the work is undone."""
    try:
        _pass_on_log()
        finished = False
        while not finished:
            await _news_of(call)
            output, finished, _ = call.poll()
            _pass_on_log()
            for stream, data in output:
                if (callback := callbacks[stream]) and isinstance(
                    done := callback(data), Awaitable
                ):
                    await done
    except GeneratorExit:
        call.cancel()
        raise
    except BaseException:
        call.cancel()
        trio = _running_trio()
        with trio.CancelScope(shield=True) if trio else nullcontext():
            while not call.poll()[2]:
                await _news_of(call)
        raise
    return call.result()


def _running_trio() -> Any:
    trio = sys.modules.get("trio")
    return trio if trio and trio.lowlevel.in_trio_task() else None


async def _news_of(call: _native.Call[_T]) -> None:
    if trio := _running_trio():
        await trio.lowlevel.wait_readable(call.fileno())
        return
    import asyncio  # Only for those who use it: it takes longer to import than all the rest.

    loop, fd = asyncio.get_running_loop(), call.fileno()
    readable = loop.create_future()
    loop.add_reader(fd, lambda: None if readable.done() else readable.set_result(None))
    try:
        await readable
    finally:
        if not loop.is_closed():
            loop.remove_reader(fd)
