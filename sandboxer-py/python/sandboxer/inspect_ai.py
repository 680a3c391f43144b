"""Inspect's evals with no Docker: ``inspect eval task.py --sandbox sandboxer``.

It takes a task's Dockerfile or compose file, the path of a profile, or a `Config`. It needs the
extra ``sandboxer-py[inspect]``.
"""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar, Literal, overload

import yaml
from inspect_ai.util import (
    ComposeConfig,
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUserUnsupportedError,
    is_dockerfile,
    sandboxenv,
)
from pydantic import BaseModel

from . import AsyncBroker, AsyncGroup, AsyncSandbox, Identity, errors
from ._tasks import INTERNET, Tables, as_docker, compose_files, exit_code, literal, notes

__all__ = ["Config", "SandboxerEnvironment"]

IDENTITY = Identity(actor="inspect", project="inspect")
_FILES = ["compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml", "Dockerfile"]
# A task is a program of the host's, so its compose file has no less right to the host's files.
_FOR_COMPOSE = {**INTERNET, "group": {"allow_host_paths": True}}


class Config(BaseModel, frozen=True, extra="forbid"):
    """The arguments of `Sandbox.create` for each sample, or a Dockerfile or a compose `file`."""

    file: str | None = None
    profile: str | None = None
    overrides: dict[str, Any] = {}
    repo: str | None = None
    snapshot: str | None = None
    backend: str | None = None
    image: str | None = None
    allow_unisolated: bool = False

    def __hash__(self) -> int:
        return hash(self.model_dump_json())


def _config_of(given: SandboxEnvironmentConfigType | None) -> Config:
    if isinstance(given, BaseModel):
        return Config() if isinstance(given, ComposeConfig) else Config(**given.model_dump())
    is_file = given is not None and (given.endswith((".yaml", ".yml")) or is_dockerfile(given))
    return Config(file=given) if is_file else Config(profile=given)


async def _up(
    source: Path | ComposeConfig, config: Config, metadata: dict[str, str]
) -> tuple[AsyncGroup, str]:
    """Brings up a task's services, and names the default one."""
    folder = Path.cwd() if isinstance(source, ComposeConfig) else source.absolute().parent
    first: Tables | Path
    if isinstance(source, ComposeConfig):
        first = document = source.model_dump(mode="json", by_alias=True, exclude_none=True)
    elif is_dockerfile(str(source)):
        build = {"context": ".", "dockerfile": literal(source.name)}
        only = {"build": build, "command": "tail -f /dev/null", "network_mode": "none"}
        first = document = {"services": {"default": only}}
    else:
        # Every value is then text, and a tag of Compose's is no error.
        first, document = source, yaml.load(source.read_bytes(), yaml.BaseLoader) or {}
    services = document.get("services") or {}

    def marked(key: str) -> list[str]:
        return [name for name in services if str(services[name].get(key)).lower() == "true"]

    # A registry's image of that name would be a stranger's.
    last = {
        "services": {
            name: {"pull_policy": "never"}
            for name in marked("x-local")
            if "build" not in services[name]
        }
    }
    variables = {
        f"SAMPLE_METADATA_{key.replace(' ', '_').upper()}": str(value)
        for key, value in metadata.items()
    }
    with compose_files(first, last) as files:
        group = await AsyncGroup.up(
            files,
            config.profile,
            project_dir=folder,
            env={**os.environ, **variables},
            overrides=as_docker(config.profile, config.overrides, default=_FOR_COMPOSE),
            identity=IDENTITY,
        )
    default = ["default", *marked("x-default")][-1]
    if default not in group:
        await group.down()
        raise RuntimeError("no service is named `default`, and none has `x-default: true`")
    return group, default


@contextmanager
def _as_inspect_has_them(user: str | None) -> Iterator[None]:
    """A lost sandbox is no `SandboxUnavailableError`: the model would get that, and be scored."""
    try:
        yield
    except errors.InvalidRequestError as error:
        # Inspect shows the model an error with Python's own words for this, and ends on any other.
        if "NUL byte" in str(error):
            raise ValueError("embedded null byte") from error
        raise
    except (errors.UnsupportedError, errors.UserNotFoundError) as error:
        if user is None:
            raise
        raise SandboxUserUnsupportedError(f"cannot act as {user}: {error}") from error


@sandboxenv(name="sandboxer")
class SandboxerEnvironment(SandboxEnvironment):
    """Inspect's view of `sandbox`, which a scorer may also use directly, as for its `diff`."""

    _not_cleaned_up: ClassVar[dict[str, SandboxerEnvironment]] = {}

    def __init__(
        self, sandbox: AsyncSandbox, group: AsyncGroup | None = None, folder: str | None = None
    ) -> None:
        super().__init__()
        self.sandbox, self._group, self._folder = sandbox, group, folder

    @classmethod
    def config_files(cls) -> list[str]:
        return _FILES

    @classmethod
    def is_docker_compatible(cls) -> bool:
        return True

    @classmethod
    def default_concurrency(cls) -> int:
        # A sandbox mostly waits for its model, and costs next to nothing meanwhile.
        return 8 * len(os.sched_getaffinity(0))

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> Config:
        return Config(**config)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        ours = _config_of(config)
        arguments = ours.model_dump(exclude={"file", "profile", "overrides"})
        source = config if isinstance(config, ComposeConfig) else ours.file and Path(ours.file)
        if not source:
            overrides = as_docker(ours.profile, ours.overrides)
            create = AsyncSandbox.create(
                ours.profile, **arguments, overrides=overrides, identity=IDENTITY
            )
            made = {"default": cls(await create)}
        elif any(arguments.values()):
            raise ValueError("beside a `file`, a Config can only have `profile` and `overrides`")
        else:
            group, default = await _up(source, ours, metadata)
            folders = {it.service: it.working_dir for it in (await group.status()).services}
            made = {name: cls(group[name], group, folders[name]) for name in [default, *group]}
        cls._not_cleaned_up |= {it.sandbox.id: it for it in made.values()}
        return {**made}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            await environment.as_type(cls)._destroy()

    @classmethod
    async def task_cleanup(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, cleanup: bool
    ) -> None:
        for environment in list(cls._not_cleaned_up.values()):
            await (environment._destroy() if cleanup else environment._leave_running())

    async def _destroy(self) -> None:
        await (self.sandbox.destroy() if self._group is None else self._group.down())
        self._not_cleaned_up.pop(self.sandbox.id, None)

    async def _leave_running(self) -> None:
        try:
            await self.sandbox.detach()
        except (errors.UnsupportedError, errors.NotReadyError, errors.ExpiredError):
            await self.sandbox.stop()
            await self.sandbox.resume(detach=True)
        del self._not_cleaned_up[self.sandbox.id]
        print(f"To enter the sandbox: {(await self.connection()).command}")
        print(f"To remove it: inspect sandbox cleanup sandboxer {self.sandbox.id}")

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        broker = AsyncBroker()
        ours = [status for status in await broker.list() if status.identity == IDENTITY]
        for status in ours if id is None else [await broker.get(id)]:
            if status.group is None or status.state == "destroyed":
                await broker.destroy(status.sandbox_id)
            else:
                with suppress(errors.SandboxNotFoundError):
                    await (await AsyncGroup.attach(status.group, identity=IDENTITY)).down()

    def _inside(self, path: str) -> str:
        return os.path.join(self._folder or "", path)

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
                    cmd,
                    stdin=input,
                    cwd=self._inside(cwd or "."),
                    env=env,
                    user=user,
                    timeout=timeout,
                    max_output=limit,
                )
                code = exit_code(result)
        except (FileNotFoundError, NotADirectoryError, errors.TooLargeError) as error:
            return ExecResult(success=False, returncode=127, stdout="", stderr=f"{error}\n")
        stdout, stderr = result.stdout_text, result.stderr_text
        if result.outcome == "timed_out":
            raise SandboxTimeoutError("the command timed out", stdout + stderr, reason="command")
        if result.truncated:
            shown = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR
            raise OutputLimitExceededError(shown, stdout + stderr)
        stderr += notes(result)
        return ExecResult(success=result.ok, returncode=code, stdout=stdout, stderr=stderr)

    async def write_file(
        self, file: str, contents: str | bytes, *, user: str | None = None
    ) -> None:
        with _as_inspect_has_them(user):
            await self.sandbox.write_file(self._inside(file), contents, user=user)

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
                contents = await self.sandbox.read_file(
                    self._inside(file), max_bytes=limit, user=user
                )
        except errors.TooLargeError as error:
            shown = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR
            raise OutputLimitExceededError(shown, None) from error
        return contents.decode() if text else contents
