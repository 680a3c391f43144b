"""A sandbox for each sample of an Inspect eval: ``Task(..., sandbox="sandboxer")``.

Give a profile with ``sandbox=("sandboxer", "./kali.toml")``, or more with a `Config` in its place.
It needs the extra ``sandboxer-py[inspect]``.
"""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, overload

from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
)
from pydantic import BaseModel

from . import AsyncSandbox, Broker, Identity, errors
from ._notes import notes

__all__ = ["Config", "SandboxerEnvironment"]

IDENTITY = Identity(actor="inspect", project="inspect")
# A solver's tools and Inspect's own services run side by side.
SHARED = {"exec": {"max_concurrent": 64, "when_busy": "wait"}}


class Config(BaseModel, frozen=True, extra="forbid"):
    """The arguments of `Sandbox.create` for each sample."""

    profile: str | None = None
    repo: str | None = None
    snapshot: str | None = None
    backend: str | None = None
    image: str | None = None
    allow_unisolated: bool = False


@contextmanager
def _as_inspect_has_them(user: str | None) -> Iterator[None]:
    try:
        yield
    except (errors.UnsupportedError, errors.UserNotFoundError) as error:
        if user is None:
            raise
        raise SandboxUserUnsupportedError(f"cannot act as {user}: {error}") from error
    except (errors.NotReadyError, errors.ExpiredError, errors.ConnectionLostError) as error:
        raise SandboxUnavailableError(str(error)) from error


@sandboxenv(name="sandboxer")
class SandboxerEnvironment(SandboxEnvironment):
    """Inspect's view of `sandbox`, which a scorer may also use directly, as for its `diff`."""

    def __init__(self, sandbox: AsyncSandbox) -> None:
        super().__init__()
        self.sandbox = sandbox

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> Config:
        return Config(**config)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        given = config.model_dump() if isinstance(config, BaseModel) else {"profile": config}
        arguments = Config(**given).model_dump()
        sandbox = await AsyncSandbox.create(**arguments, overrides=SHARED, identity=IDENTITY)
        return {"default": cls(sandbox)}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            await environment.as_type(cls).sandbox.destroy()

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        broker = Broker()
        ours = [status.sandbox_id for status in broker.list() if status.identity == IDENTITY]
        for sandbox_id in ours if id is None else [id]:
            broker.destroy(sandbox_id)

    def default_polling_interval(self) -> float:
        return 0.2

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        argv = ["sandboxer", "shell", self.sandbox.id, "--actor=inspect", "--project=inspect"]
        argv += [] if user is None else [f"--user={user}"]
        return SandboxConnection(type="sandboxer", command=shlex.join(argv))

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        try:
            with _as_inspect_has_them(user):
                result = await self.sandbox.exec(
                    cmd, stdin=input, cwd=cwd, env=env, user=user, timeout=timeout, max_output=limit
                )
        except FileNotFoundError as error:
            return ExecResult(success=False, returncode=127, stdout="", stderr=f"{error}\n")
        stdout, stderr = result.stdout_text, result.stderr_text
        if result.outcome == "timed_out":
            raise SandboxTimeoutError("the command timed out", stdout + stderr, reason="command")
        if result.outcome == "expired":
            raise SandboxUnavailableError("the sandbox expired while the command ran")
        if result.truncated:
            shown = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR
            raise OutputLimitExceededError(shown, stdout + stderr)
        stderr += notes(result)
        code = 128 + (result.signal or 9) if result.exit_code is None else result.exit_code
        return ExecResult(success=result.ok, returncode=code, stdout=stdout, stderr=stderr)

    async def write_file(
        self, file: str, contents: str | bytes, *, user: str | None = None
    ) -> None:
        with _as_inspect_has_them(user):
            await self.sandbox.write_file(file, contents, user=user)

    @overload
    async def read_file(
        self, file: str, text: Literal[True] = True, *, user: str | None = None
    ) -> str: ...

    @overload
    async def read_file(
        self, file: str, text: Literal[False], *, user: str | None = None
    ) -> bytes: ...

    async def read_file(
        self, file: str, text: bool = True, *, user: str | None = None
    ) -> str | bytes:
        limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        try:
            with _as_inspect_has_them(user):
                contents = await self.sandbox.read_file(file, max_bytes=limit, user=user)
        except errors.TooLargeError as error:
            shown = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR
            raise OutputLimitExceededError(shown, None) from error
        return contents.decode() if text else contents
