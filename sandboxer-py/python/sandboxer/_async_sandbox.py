"""The handle for asyncio. Its methods are those of `Sandbox`, as `_twins` explains."""

from __future__ import annotations

import functools
from collections.abc import Callable, Coroutine, Generator
from contextlib import suppress
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, cast

from ._handle import Creation, Handle, warn
from ._process import AsyncProcess, Process
from ._sandbox import Sandbox
from ._twins import Awaiting, awaited, awaited_as
from ._types import Text
from .errors import SandboxNotFoundError
from .records import Identity

_P = ParamSpec("_P")


def _opening(
    method: Callable[Concatenate[Any, _P], Any],
) -> Callable[Concatenate[Any, _P], Opening]:
    """`awaited`, for a method that makes a sandbox: `async with` takes its result too."""

    async def start(*args: Any, **kwargs: Any) -> Any:
        return await method(*args, **kwargs)

    @functools.wraps(method)
    def twin(self: Any, /, *args: _P.args, **kwargs: _P.kwargs) -> Opening:
        return Opening(start(self, *args, **kwargs))

    return twin


def _opening_classmethod(method: Callable[_P, Sandbox]) -> staticmethod[_P, Opening]:
    """`_opening`, for a class method. To a type checker, `cls` is already bound."""
    return cast("staticmethod[_P, Opening]", classmethod(_opening(cast(Any, method).__func__)))


def _async_process(process: Process) -> AsyncProcess:
    return AsyncProcess(process._inner)


def _async_processes(processes: list[Process]) -> list[AsyncProcess]:
    return [_async_process(process) for process in processes]


class AsyncSandbox(Handle, Awaiting):
    """`Sandbox`, with every method awaited. It belongs to no one event loop.

    Await `create`, `attach` and `fork`, or use them in `async with`. The callbacks of `exec` run in
    the awaiting task, and may be `async`. A diff's own `patch` and `apply` block.

    Cancelling a task kills its exec, or undoes its create, before `CancelledError` is raised. A
    `destroy` that has begun is finished all the same.
    """

    __slots__ = ()

    create = _opening_classmethod(Sandbox.create)
    fork = _opening(Sandbox.fork)
    spawn = awaited_as(Sandbox.spawn, _async_process)
    process = awaited_as(Sandbox.process, _async_process)
    processes = awaited_as(Sandbox.processes, _async_processes)
    status = awaited(Sandbox.status)
    set_ttl = awaited(Sandbox.set_ttl)
    set_network = awaited(Sandbox.set_network)
    stop = awaited(Sandbox.stop)
    resume = awaited(Sandbox.resume)
    destroy = awaited(Sandbox.destroy)
    exec = awaited(Sandbox.exec)
    forward = awaited(Sandbox.forward)
    grant = awaited(Sandbox.grant)
    revoke = awaited(Sandbox.revoke)
    members = awaited(Sandbox.members)
    read_file = awaited(Sandbox.read_file)
    read_text = awaited(Sandbox.read_text)
    write_file = awaited(Sandbox.write_file)
    remove = awaited(Sandbox.remove)
    list_dir = awaited(Sandbox.list_dir)
    stat = awaited(Sandbox.stat)
    upload = awaited(Sandbox.upload)
    download = awaited(Sandbox.download)
    diff = awaited(Sandbox.diff)
    sync = awaited(Sandbox.sync)
    fetch = awaited(Sandbox.fetch)
    snapshot = awaited(Sandbox.snapshot)
    rollback = awaited(Sandbox.rollback)
    rollback_to_start = awaited(Sandbox.rollback_to_start)
    commit = awaited(Sandbox.commit)

    @classmethod
    def attach(
        cls, sandbox_id: str, *, identity: Identity | None = None, state_dir: Text | None = None
    ) -> Opening:
        """See `Sandbox.attach`. Await it, or use it in `async with`, which only lets go."""

        async def attach() -> AsyncSandbox:
            return cls._attach(sandbox_id, identity, state_dir)

        return Opening(attach())

    async def __aenter__(self) -> AsyncSandbox:
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._is_ours_to_destroy:
            with suppress(SandboxNotFoundError):
                await self.destroy()

    @classmethod
    async def _adopt(
        cls, call: Creation, state_dir: Path, identity: Identity | None
    ) -> AsyncSandbox:
        native, warnings = await cls._wait(call)
        try:
            warn(warnings)
        except BaseException:
            await cls._wait(native.destroy())
            raise
        return cls._wrap(native, state_dir, identity, created=True)


class Opening(Coroutine[Any, Any, AsyncSandbox]):
    """A coroutine that gives an `AsyncSandbox`, and that `async with` can also take directly."""

    __slots__ = ("_coroutine", "_sandbox")

    def __init__(self, coroutine: Coroutine[Any, Any, AsyncSandbox]) -> None:
        self._coroutine = coroutine

    def __await__(self) -> Generator[Any, None, AsyncSandbox]:
        return self._coroutine.__await__()

    def send(self, value: Any, /) -> Any:
        return self._coroutine.send(value)

    def throw(self, *exception: Any) -> Any:
        return self._coroutine.throw(*exception)

    def close(self) -> None:
        self._coroutine.close()

    async def __aenter__(self) -> AsyncSandbox:
        self._sandbox = await self._coroutine
        return self._sandbox

    async def __aexit__(self, *exception: object) -> None:
        await self._sandbox.__aexit__(*exception)
