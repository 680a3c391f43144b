"""A sandbox client for the OpenAI Agents SDK: ``SandboxRunConfig(client=SandboxClient())``.

It needs the extra ``sandboxer-py[openai-agents]``.
"""

from __future__ import annotations

import io
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from agents.sandbox import errors as theirs
from agents.sandbox.manifest import Manifest
from agents.sandbox.session import SandboxSession, SandboxSessionState, pty_types
from agents.sandbox.session.base_sandbox_session import BaseSandboxSession
from agents.sandbox.session.sandbox_client import BaseSandboxClient, BaseSandboxClientOptions
from agents.sandbox.session.tar_workspace import (
    shell_tar_exclude_args,
    validate_workspace_tar_for_extraction,
)
from agents.sandbox.session.workspace_payloads import coerce_write_payload
from agents.sandbox.snapshot import SnapshotBase, SnapshotSpec, resolve_snapshot
from agents.sandbox.types import ExecResult, ExposedPortEndpoint, User
from agents.sandbox.util import tar_utils

from . import AsyncProcess, AsyncSandbox, Forward, Identity, SandboxerError, errors
from ._tasks import INTERNET, MODELS_MISTAKES, as_docker, exit_code, notes

__all__ = ["SandboxClient", "SandboxClientOptions"]

IDENTITY = Identity(actor="openai-agents", project="openai-agents")
_MAX_UPDATE = 16 << 20


class SandboxClientOptions(BaseSandboxClientOptions, extra="forbid"):
    """The arguments of `Sandbox.create`, and the ports that `resolve_exposed_port` may forward."""

    type: Literal["sandboxer"] = "sandboxer"
    image: str | None = None
    build: str | None = None
    profile: str | None = None
    overrides: dict[str, Any] = {}  # noqa: RUF012 (Pydantic copies it.)
    exposed_ports: tuple[int, ...] = ()


class State(SandboxSessionState):
    type: Literal["sandboxer"] = "sandboxer"
    sandbox_id: str
    options: SandboxClientOptions


class SandboxClient(BaseSandboxClient[SandboxClientOptions | None]):
    """Gives each session a sandbox, whose workspace is the manifest's root."""

    backend_id = "sandboxer"
    supports_default_options = True

    async def create(
        self,
        *,
        snapshot: SnapshotSpec | SnapshotBase | None = None,
        manifest: Manifest | None = None,
        options: SandboxClientOptions | None = None,
    ) -> SandboxSession:
        manifest = self._validate_manifest_for_create(manifest or Manifest())
        options, session_id = options or SandboxClientOptions(), uuid.uuid4()
        state = State(
            session_id=session_id,
            snapshot=resolve_snapshot(snapshot, str(session_id)),
            manifest=manifest,
            exposed_ports=options.exposed_ports,
            sandbox_id="",
            options=options,
        )
        return self._wrap_session(Session(await _create(state), state))

    async def resume(self, state: SandboxSessionState) -> SandboxSession:
        """Goes on in the same sandbox. If that is gone, a new one gets the SDK's snapshot."""
        if not isinstance(state, State):
            raise TypeError(f"this is the state of a session of {state.type}")
        state.assert_path_grants_rebound()
        sandbox = None
        with suppress(errors.SandboxNotFoundError):
            known = await AsyncSandbox.attach(state.sandbox_id, identity=IDENTITY)
            sandbox = known if (await known.status()).state != "destroyed" else None
        session = Session(sandbox or await _create(state), state)
        session._set_start_state_preserved(sandbox is not None)
        return self._wrap_session(session)

    async def delete(self, session: SandboxSession) -> SandboxSession:
        if not isinstance(session._inner, Session):
            raise TypeError("this is a session of another client")
        await session._inner.sandbox.destroy()
        return session

    def deserialize_session_state(self, payload: dict[str, object]) -> SandboxSessionState:
        return self._deserialize_session_state_payload(payload, State)


async def _create(state: State) -> AsyncSandbox:
    options, manifest = state.options, state.manifest
    if manifest.mount_targets() or any(it.host_path for it in manifest.extra_path_grants):
        raise errors.UnsupportedError("a manifest can mount nothing here; use LocalDir to copy")
    root = {"workspace": {"dir": manifest.root}}
    sandbox = await AsyncSandbox.create(
        options.profile,
        image=options.image,
        build=options.build,
        overrides=as_docker(options.profile, root, options.overrides, default=INTERNET),
        identity=IDENTITY,
    )
    state.sandbox_id, state.workspace_root_ready = sandbox.id, False
    return sandbox


def _name(user: str | User | None) -> str | None:
    return user.name if isinstance(user, User) else user


@contextmanager
def _as_transport_error(argv: Sequence[str]) -> Iterator[None]:
    try:
        yield
    except SandboxerError as error:
        raise theirs.ExecTransportError(command=argv, message=str(error), cause=error) from error


class Session(BaseSandboxSession):
    """The SDK's view of `sandbox`."""

    def __init__(self, sandbox: AsyncSandbox, state: State) -> None:
        self.sandbox, self.state = sandbox, state
        self._env: dict[str, str] = {}
        self._processes: dict[int, AsyncProcess] = {}
        self._forwards: dict[int, Forward] = {}

    async def _ensure_backend_started(self) -> None:
        # With each command, since they may be secrets, which a profile would put on the disk.
        self._env = await self.state.manifest.environment.resolve()
        await self.sandbox.resume()

    async def _shutdown_backend(self) -> None:
        self._forwards.clear()
        await self.sandbox.stop()

    async def running(self) -> bool:
        return (await self.sandbox.status()).state == "ready"

    async def exec(
        self,
        *command: str | Path,
        timeout: float | None = None,
        shell: bool | list[str] = True,
        user: str | User | None = None,
    ) -> ExecResult:
        # The base class would name the user to `sudo`.
        argv = self._prepare_exec_command(*command, shell=shell, user=None)
        with _as_transport_error(argv):
            try:
                result = await self.sandbox.exec(
                    argv, env=self._env, timeout=timeout, user=_name(user)
                )
            except MODELS_MISTAKES as error:
                return ExecResult(stdout=b"", stderr=f"{error}\n".encode(), exit_code=127)
            if result.outcome == "timed_out":
                raise theirs.ExecTimeoutError(command=argv, timeout_s=timeout)
            stderr = result.stderr + notes(result).encode()
            return ExecResult(stdout=result.stdout, stderr=stderr, exit_code=exit_code(result))

    async def _exec_internal(
        self, *command: str | Path, timeout: float | None = None
    ) -> ExecResult:
        return await self.exec(*command, timeout=timeout, shell=False)

    def supports_pty(self) -> bool:
        return True

    async def pty_exec_start(
        self,
        *command: str | Path,
        timeout: float | None = None,
        shell: bool | list[str] = True,
        user: str | User | None = None,
        tty: bool = False,
        yield_time_s: float | None = None,
        max_output_tokens: int | None = None,
    ) -> pty_types.PtyExecUpdate:
        argv = self._prepare_exec_command(*command, shell=shell, user=None)
        with _as_transport_error(argv):
            try:
                process = await self.sandbox.spawn(
                    argv,
                    env=self._env,
                    user=_name(user),
                    merge_stderr=True,
                    pty=(24, 80) if tty else None,
                )
            except MODELS_MISTAKES as error:
                return pty_types.PtyExecUpdate(None, f"{error}\n".encode(), 127, None)
            if not tty:
                await process.close_stdin()
        number = pty_types.allocate_pty_process_id(set(self._processes))
        self._processes[number] = process
        wait = pty_types.clamp_pty_yield_time_ms(
            int(1000 * (10 if yield_time_s is None else yield_time_s))
        )
        return await self._update(number, wait, max_output_tokens)

    async def pty_write_stdin(
        self,
        *,
        session_id: int,
        chars: str,
        yield_time_s: float | None = None,
        max_output_tokens: int | None = None,
    ) -> pty_types.PtyExecUpdate:
        process = self._resolve_pty_session_entry(
            pty_processes=self._processes, session_id=session_id
        )
        if chars and process.info.pty is None:
            # The SDK's tool knows this error by its words.
            raise RuntimeError("stdin is not available for this process")
        # It may have ended meanwhile, which the update tells.
        with _as_transport_error(process.info.argv), suppress(errors.SandboxIOError):
            await process.write(chars)
        wait = pty_types.resolve_pty_write_yield_time_ms(
            yield_time_ms=int(1000 * (yield_time_s or 0)), input_empty=not chars
        )
        return await self._update(session_id, wait, max_output_tokens)

    async def _update(
        self, number: int, milliseconds: int, max_tokens: int | None
    ) -> pty_types.PtyExecUpdate:
        """What the process prints until it ends, or the time is over."""
        process, end = self._processes[number], time.monotonic() + milliseconds / 1000
        output, code = bytearray(), None
        with _as_transport_error(process.info.argv), suppress(errors.WaitTimeoutError):
            while (
                code is None and len(output) < _MAX_UPDATE and (left := end - time.monotonic()) > 0
            ):
                chunk = await process.read(timeout=left)
                output += (
                    f"[{chunk.lost} bytes are left out]\n".encode() if chunk.lost else b""
                ) + chunk
                if not chunk:
                    result = await process.wait()
                    output += notes(result).encode()
                    code = exit_code(result)
                    self._processes.pop(number, None)
        text, tokens = pty_types.truncate_text_by_tokens(
            output.decode(errors="replace"), max_tokens
        )
        return pty_types.PtyExecUpdate(
            number if code is None else None, text.encode(), code, tokens
        )

    async def pty_terminate_all(self) -> None:
        while self._processes:
            with suppress(errors.NotReadyError, errors.ExpiredError, errors.ProcessNotFoundError):
                await self._processes.popitem()[1].kill()

    async def _resolve_exposed_port(self, port: int) -> ExposedPortEndpoint:
        if port not in self._forwards:
            self._forwards[port] = await self.sandbox.forward(port)
        return ExposedPortEndpoint(host="127.0.0.1", port=self._forwards[port].host_port)

    async def _validate_path_access(self, path: Path | str, *, for_write: bool = False) -> Path:
        return await self._validate_remote_path_access(path, for_write=for_write)

    async def read(self, path: Path, *, user: str | User | None = None) -> io.IOBase:
        inside = await self._validate_path_access(path)
        try:
            return io.BytesIO(await self.sandbox.read_file(inside, user=_name(user)))
        except FileNotFoundError as error:
            raise theirs.WorkspaceReadNotFoundError(path=path, cause=error) from error
        except SandboxerError as error:
            raise theirs.WorkspaceArchiveReadError(path=path, cause=error) from error

    async def write(self, path: Path, data: io.IOBase, *, user: str | User | None = None) -> None:
        contents = coerce_write_payload(path=path, data=data).stream.read()
        inside = await self._validate_path_access(path, for_write=True)
        try:
            await self.sandbox.write_file(inside, contents, user=_name(user))
        except SandboxerError as error:
            raise theirs.WorkspaceArchiveWriteError(path=path, cause=error) from error

    async def persist_workspace(self) -> io.IOBase:
        archive, root = io.BytesIO(), self._workspace_root_path()
        skipped = shell_tar_exclude_args(
            root.name / it for it in self._persist_workspace_skip_relpaths()
        )
        script = f'tar -c -C .. {" ".join(skipped)} "./$0"'
        try:
            argv = ["sh", "-c", script, root.name]
            (await self.sandbox.exec(argv, on_stdout=archive.write, max_output=4096)).check()
        except SandboxerError as error:
            raise theirs.WorkspaceArchiveReadError(path=root, cause=error) from error
        archive.seek(0)
        return tar_utils.strip_tar_member_prefix(
            archive, prefix=root.name, relativize_symlinks_under=root
        )

    async def hydrate_workspace(self, data: io.IOBase) -> None:
        root = self._workspace_root_path()
        archive = coerce_write_payload(path=root, data=data).stream.read()
        try:
            validate_workspace_tar_for_extraction(archive, protected=set())
            prepared = tar_utils.prepare_tar_bytes_for_hydration(archive)
            (await self.sandbox.exec(["tar", "-x"], stdin=prepared)).check()
        except (SandboxerError, tar_utils.UnsafeTarMemberError) as error:
            raise theirs.WorkspaceArchiveWriteError(path=root, cause=error) from error
