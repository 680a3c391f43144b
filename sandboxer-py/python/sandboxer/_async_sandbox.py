"""The handle for asyncio and Trio. Its methods are those of `Sandbox`, as `_twins` explains."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from ._handle import Creation, Handle, warn
from ._opening import Opening, opening, opening_classmethod
from ._process import AsyncProcess, Process
from ._sandbox import Sandbox
from ._shell import AsyncShell
from ._twins import Awaiting, awaited, awaited_as
from ._types import Text
from .errors import SandboxNotFoundError
from .records import Identity


def _own_class() -> type[AsyncSandbox]:
    return AsyncSandbox


def _kept_shell() -> type[AsyncShell]:
    return AsyncShell


def _async_process(process: Process) -> AsyncProcess:
    return AsyncProcess(process._inner)


def _async_processes(processes: list[Process]) -> list[AsyncProcess]:
    return [_async_process(process) for process in processes]


class AsyncSandbox(Handle, Awaiting):
    """`Sandbox`, with every method awaited. It belongs to no one event loop.

    Await `create`, `attach`, `fork` and `shell`, or use them in `async with`. The callbacks of
    `exec` run in the awaiting task, and may be `async`. A diff has `apply_async` and `patch_async`.

    Cancelling a task kills its exec, or undoes its create, before `CancelledError` is raised. A
    `destroy` that has begun is finished all the same.
    """

    __slots__ = ()

    _shell_class = AsyncShell

    create = opening_classmethod(Sandbox.create, _own_class)
    fork = opening(Sandbox.fork, _own_class)
    shell = opening(Sandbox.shell, _kept_shell)
    spawn = awaited_as(Sandbox.spawn, _async_process)
    process = awaited_as(Sandbox.process, _async_process)
    processes = awaited_as(Sandbox.processes, _async_processes)
    status = awaited(Sandbox.status)
    set_ttl = awaited(Sandbox.set_ttl)
    set_network = awaited(Sandbox.set_network)
    stop = awaited(Sandbox.stop)
    resume = awaited(Sandbox.resume)
    detach = awaited(Sandbox.detach)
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
    ) -> Opening[AsyncSandbox]:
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
