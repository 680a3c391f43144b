"""Handles on background processes, and on forwards."""

from __future__ import annotations

from collections.abc import AsyncIterator, Generator, Iterator
from typing import Any

from . import _native
from ._twins import Awaiting, Blocking, awaited
from ._types import Data, Duration
from .records import ExecResult, ProcessInfo


class Chunk(bytes):
    """Some output of a background process.

    Attributes:
        lost: How many bytes before these were dropped from the ring before this reader came.
    """

    lost: int = 0


def _chunk(read: tuple[bytes, int]) -> Chunk:
    data, lost = read
    chunk = Chunk(data)
    chunk.lost = lost
    return chunk


class _ProcessHandle:
    __slots__ = ("_inner", "info")

    info: ProcessInfo
    """The process as it was when this handle was made."""

    def __init__(self, native: _native.Process) -> None:
        """Use a sandbox's `spawn` or `process`."""
        self._inner = native
        self.info = native.info()

    @property
    def id(self) -> str:
        """The id by which `Sandbox.process` finds this process again."""
        return self.info.process_id

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id} {self.info.argv}>"


class Process(_ProcessHandle, Blocking):
    """A background process, with this handle's own place in its output.

    Dropping the handle stops nothing.
    """

    __slots__ = ()

    def write(self, data: Data) -> None:
        """Writes to the process's stdin or terminal, and waits while that is full."""
        return self._wait(self._inner.write(data))

    def close_stdin(self) -> None:
        """Closes the process's stdin. On a terminal, this types the end-of-file key."""
        return self._wait(self._inner.close_stdin())

    def resize(self, rows: int, cols: int) -> None:
        """Changes the size of the process's terminal."""
        return self._wait(self._inner.resize(rows, cols))

    def kill(self, signal: int = 9) -> None:
        """Signal 9 kills the process with all that it started. Any other goes to its group."""
        return self._wait(self._inner.kill(signal))

    def read(self, stream: str = "stdout", *, timeout: Duration | None = None) -> Chunk:
        """The next bytes of `stdout` or `stderr`, once there are any; `b""` at the end.

        Their `lost` says whether some were missed.

        Raises:
            WaitTimeoutError: None came within `timeout`.
        """
        return self._then(self._wait(self._inner.read(stream=stream, timeout=timeout)), _chunk)

    def wait(self, timeout: Duration | None = None) -> ExecResult:
        """Waits for the process's result, which has both ends of the output, read or not.

        Raises:
            WaitTimeoutError: It did not end within `timeout`, and goes on.
        """
        return self._wait(self._inner.wait(timeout=timeout))

    def poll(self) -> ExecResult | None:
        """The process's result, if it has ended."""
        return self._wait(self._inner.poll())

    def __iter__(self) -> Iterator[Chunk]:
        """Reads stdout to its end."""
        while chunk := self.read():
            yield chunk


class AsyncProcess(_ProcessHandle, Awaiting):
    """`Process`, with every method awaited. A `read` that is cancelled loses nothing."""

    __slots__ = ()

    write = awaited(Process.write)
    close_stdin = awaited(Process.close_stdin)
    resize = awaited(Process.resize)
    kill = awaited(Process.kill)
    read = awaited(Process.read)
    wait = awaited(Process.wait)
    poll = awaited(Process.poll)

    def __aiter__(self) -> AsyncIterator[Chunk]:
        """Reads stdout to its end."""
        return self

    async def __anext__(self) -> Chunk:
        if chunk := await self.read():
            return chunk
        raise StopAsyncIteration


class Done:
    """The result of a call that never has to wait. Code for asyncio may await it all the same."""

    def __await__(self) -> Generator[Any, None, None]:
        yield from ()


class Forward:
    """A port on the host's 127.0.0.1 that leads to one inside, until `close` or the sandbox's end.

    Leaving a `with` or an `async with` block on it closes it. Dropping it does not.
    """

    __slots__ = ("_inner",)

    def __init__(self, native: _native.Forward) -> None:
        """Use a sandbox's `forward`."""
        self._inner = native

    @property
    def host_port(self) -> int:
        """The port on the host."""
        return self._inner.host_port

    def close(self) -> Done:
        """Stops listening, and cuts its connections."""
        self._inner.close()
        return Done()

    def __enter__(self) -> Forward:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Forward:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Forward 127.0.0.1:{self.host_port}>"
