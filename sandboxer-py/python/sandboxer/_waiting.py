"""Waiting for a call, from a thread or from a task.

The waiting is done here and not in Rust, so that the GIL, signals and cancellation work as they do
for any other I/O. Callbacks and log handlers run in the thread or task that waits.
"""

from __future__ import annotations

import logging
import select
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from . import _native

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


def wait(call: _native.Call[_T], callbacks: Callbacks = (None, None)) -> _T:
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
        patience = float("inf") if isinstance(error, Exception) else _INTERRUPT_GRACE
        deadline = time.monotonic() + patience
        while not call.poll()[2] and time.monotonic() < deadline:
            news.poll(_TICK_MS)
        raise
    return call.result()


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
        while not call.poll()[2]:
            await _news_of(call)
        raise
    return call.result()


async def _news_of(call: _native.Call[_T]) -> None:
    import asyncio  # Only for those who use it: it takes longer to import than all the rest.

    loop, fd = asyncio.get_running_loop(), call.fileno()
    readable = loop.create_future()
    loop.add_reader(fd, lambda: None if readable.done() else readable.set_result(None))
    try:
        await readable
    finally:
        if not loop.is_closed():
            loop.remove_reader(fd)
