"""The handle for asyncio."""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Generator, Iterable, Mapping
from contextlib import suppress
from typing import Any

from . import _native
from ._diff import Diff
from ._handle import Handle, to_json, warn
from ._process import AsyncProcess, Forward
from ._types import Argv, Data, Duration, Env, Size, Text
from ._waiting import await_, await_change
from .errors import SandboxNotFoundError
from .records import ExecResult, FileInfo, Identity, Member, Snapshot, Status, TransferReport


class AsyncSandbox(Handle):
    """`Sandbox`, with every method awaited. It belongs to no one event loop.

    Cancelling a task kills its exec, or undoes its create, before `CancelledError` is raised.
    """

    __slots__ = ()

    @classmethod
    def create(
        cls,
        profile: Text | None = None,
        *,
        repo: Text | None = None,
        snapshot: Snapshot | str | None = None,
        backend: str | None = None,
        image: str | None = None,
        ttl: Duration | None = None,
        overrides: Mapping[str, Any] | None = None,
        identity: Identity | None = None,
        detach: bool = False,
        allow_unisolated: bool = False,
        state_dir: Text | None = None,
    ) -> Opening:
        """See `Sandbox.create`. Await it, or use it in `async with`, which destroys at the end."""

        async def create() -> AsyncSandbox:
            broker = _native.Broker(state_dir)
            settings = (profile, repo, snapshot, backend, image, ttl, to_json(overrides))
            call = broker.create(*settings, identity, detach, allow_unisolated)
            native = await _made(call)
            return cls._wrap(native, broker.state_dir, identity, created=True)

        return Opening(create())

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

    async def status(self) -> Status:
        """See `Sandbox.status`."""
        return await await_(self._inner.status())

    async def set_ttl(self, duration: Duration) -> Status:
        """See `Sandbox.set_ttl`."""
        return await await_change(self._inner.set_ttl(duration))

    async def destroy(self) -> None:
        """See `Sandbox.destroy`. Once begun, it is finished even if the task is cancelled."""
        await await_(self._inner.destroy())

    async def exec(
        self,
        argv: Argv,
        *,
        cwd: Text | None = None,
        env: Env | None = None,
        stdin: Data | None = None,
        timeout: Duration | None = None,
        max_output: Size | None = None,
        merge_stderr: bool = False,
        user: str | None = None,
        credential_routes: Iterable[str] = (),
        on_stdout: Callable[[bytes], object] | None = None,
        on_stderr: Callable[[bytes], object] | None = None,
    ) -> ExecResult:
        """See `Sandbox.exec`. Callbacks run in this task, and may be `async`."""
        options = (cwd, env, stdin, timeout, max_output, merge_stderr, user, credential_routes)
        call = self._inner.exec(argv, *options, (on_stdout is not None, on_stderr is not None))
        return await await_(call, (on_stdout, on_stderr))

    async def spawn(
        self,
        argv: Argv,
        *,
        cwd: Text | None = None,
        env: Env | None = None,
        timeout: Duration | None = None,
        merge_stderr: bool = False,
        user: str | None = None,
        credential_routes: Iterable[str] = (),
        pty: tuple[int, int] | None = None,
    ) -> AsyncProcess:
        """See `Sandbox.spawn`."""
        options = (cwd, env, timeout, merge_stderr, user, credential_routes, pty)
        return AsyncProcess(await await_change(self._inner.spawn(argv, *options)))

    async def processes(self) -> list[AsyncProcess]:
        """See `Sandbox.processes`."""
        return [AsyncProcess(native) for native in await await_(self._inner.processes())]

    async def process(self, process_id: str) -> AsyncProcess:
        """See `Sandbox.process`."""
        return AsyncProcess(await await_(self._inner.process(process_id)))

    async def forward(
        self, port: int, *, host_port: int | None = None, shared: bool = False
    ) -> Forward:
        """See `Sandbox.forward`."""
        return Forward(await await_(self._inner.forward(port, host_port, shared)))

    async def grant(self, member: str, *, sudo: bool = False) -> Member:
        """See `Sandbox.grant`."""
        return await await_change(self._inner.grant(member, sudo))

    async def revoke(self, member: str) -> None:
        """See `Sandbox.revoke`."""
        await await_change(self._inner.revoke(member))

    async def members(self) -> list[Member]:
        """See `Sandbox.members`."""
        return await await_(self._inner.members())

    async def read_file(
        self, path: Text, *, max_bytes: Size | None = None, user: str | None = None
    ) -> bytes:
        """See `Sandbox.read_file`."""
        return await await_(self._inner.read_file(path, max_bytes, user))

    async def read_text(self, path: Text) -> str:
        """See `Sandbox.read_text`."""
        return await await_(self._inner.read_text(path))

    async def write_file(
        self, path: Text, data: Data, *, mode: int | None = None, user: str | None = None
    ) -> None:
        """See `Sandbox.write_file`."""
        await await_change(self._inner.write_file(path, data, mode, user))

    async def remove(self, path: Text, *, recursive: bool = False) -> None:
        """See `Sandbox.remove`."""
        await await_change(self._inner.remove(path, recursive))

    async def list_dir(self, path: Text = ".") -> list[FileInfo]:
        """See `Sandbox.list_dir`."""
        return await await_(self._inner.list_dir(path))

    async def stat(self, path: Text) -> FileInfo:
        """See `Sandbox.stat`."""
        return await await_(self._inner.stat(path))

    async def upload(self, host_path: Text, path: Text) -> TransferReport:
        """See `Sandbox.upload`."""
        return await await_change(self._inner.upload(host_path, path))

    async def download(
        self, path: Text, host_path: Text, *, overwrite: bool = False, max_bytes: Size | None = None
    ) -> TransferReport:
        """See `Sandbox.download`."""
        return await await_change(self._inner.download(path, host_path, overwrite, max_bytes))

    async def diff(self, since: Snapshot | str | None = None, *, ignored: bool = False) -> Diff:
        """See `Sandbox.diff`. The diff's own `patch` and `apply` block."""
        return Diff(await await_(self._inner.diff(since, ignored)), self._state_dir)

    async def snapshot(
        self, label: str | None = None, *, kind: str | None = None, replace: bool = False
    ) -> Snapshot:
        """See `Sandbox.snapshot`."""
        return await await_change(self._inner.snapshot(label, kind, replace))

    async def rollback(self, snapshot: Snapshot | str) -> Snapshot:
        """See `Sandbox.rollback`."""
        return await await_change(self._inner.rollback(snapshot))

    def fork(self, *, identity: Identity | None = None, detach: bool = False) -> Opening:
        """See `Sandbox.fork`. Await it, or use it in `async with`, which destroys at the end."""

        async def fork() -> AsyncSandbox:
            native = await _made(self._inner.fork(identity, detach))
            return self._wrap_fork(native, identity)

        return Opening(fork())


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


async def _made(call: _native.Call[tuple[_native.Sandbox, list[str]]]) -> _native.Sandbox:
    """A new sandbox, unless one of its warnings is raised as an error."""
    native, warnings = await await_(call)
    try:
        warn(warnings, stacklevel=3)
    except BaseException:
        await await_(native.destroy())
        raise
    return native
