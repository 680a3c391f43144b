"""A SWE-ReX deployment with no Docker, and no server inside: ``Deployment(image=...)``.

It needs the extra ``sandboxer-py[swe-rex]``.
"""

from __future__ import annotations

import asyncio
import io
import logging
import re
import warnings
from contextlib import suppress
from typing import Any, Literal

from pydantic import BaseModel
from swerex import exceptions
from swerex.deployment.abstract import AbstractDeployment
from swerex.deployment.hooks.abstract import CombinedDeploymentHook, DeploymentHook
from swerex.runtime import abstract as rex

from . import AsyncProcess, AsyncSandbox, AsyncShell, ExecResult, Identity, errors
from ._tasks import INTERNET, as_docker, exit_code, notes

__all__ = ["Deployment", "DeploymentConfig", "Runtime"]

IDENTITY = Identity(actor="swe-rex", project="swe-rex")
_MAX_SCREEN = 1 << 20
_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\r(?=\n)")


class DeploymentConfig(BaseModel, extra="forbid"):
    """The arguments of `Sandbox.create`."""

    type: Literal["sandboxer"] = "sandboxer"
    image: str | None = None
    build: str | None = None
    repo: str | None = None
    profile: str | None = None
    overrides: dict[str, Any] = {}

    def get_deployment(self) -> Deployment:
        return Deployment.from_config(self)


class Deployment(AbstractDeployment):
    """One sandbox, from `start` to `stop`. It takes the keys of `DeploymentConfig`."""

    def __init__(self, *, logger: logging.Logger | None = None, **settings: Any) -> None:
        self._runtime: Runtime | None = None
        self.logger = logger or logging.getLogger("sandboxer")
        self._config = DeploymentConfig(**settings)
        self._hooks = CombinedDeploymentHook()

    @classmethod
    def from_config(cls, config: DeploymentConfig) -> Deployment:
        return cls(**config.model_dump())

    def add_hook(self, hook: DeploymentHook) -> None:
        self._hooks.add_hook(hook)

    @property
    def runtime(self) -> Runtime:
        if self._runtime is None:
            raise exceptions.DeploymentNotStartedError
        return self._runtime

    async def is_alive(self, *, timeout: float | None = None) -> rex.IsAliveResponse:
        return await self.runtime.is_alive(timeout=timeout)

    async def start(self) -> None:
        config = self._config
        self._hooks.on_custom_step("Starting the sandbox")
        sandbox = await AsyncSandbox.create(
            config.profile,
            image=config.image,
            build=config.build,
            repo=config.repo,
            overrides=as_docker(config.profile, config.overrides, default=INTERNET),
            identity=IDENTITY,
        )
        self._runtime = Runtime(sandbox)

    async def stop(self) -> None:
        runtime, self._runtime = self._runtime, None
        if runtime is not None:
            await runtime.sandbox.destroy()


class Runtime(rex.AbstractRuntime):
    """SWE-ReX's view of `sandbox`. A session is a kept shell."""

    def __init__(self, sandbox: AsyncSandbox) -> None:
        self.logger = logging.getLogger("sandboxer")
        self.sandbox = sandbox
        self._sessions: dict[str, _Session] = {}

    async def is_alive(self, *, timeout: float | None = None) -> rex.IsAliveResponse:
        state = (await self.sandbox.status()).state
        return rex.IsAliveResponse(is_alive=state == "ready", message=f"the sandbox is {state}")

    async def create_session(self, request: rex.CreateSessionRequest) -> rex.CreateSessionResponse:
        if request.session in self._sessions:
            raise exceptions.SessionExistsError(f"there is a session {request.session!r} already")
        shell = await self.sandbox.shell(["bash"])
        self._sessions[request.session] = _Session(self.sandbox, shell)
        # Its own shell reads the first, as any on a terminal does.
        lines = ["[ ! -f ~/.bashrc ] || . ~/.bashrc", *(f". {it}" for it in request.startup_source)]
        result = await shell.run(
            "\n".join(lines), merge_stderr=True, timeout=request.startup_timeout
        )
        if result.outcome == "timed_out":
            raise exceptions.CommandTimeoutError("the session's files ran past its startup_timeout")
        return rex.CreateBashSessionResponse(output=result.stdout_text)

    def _session(self, name: str) -> _Session:
        if name not in self._sessions:
            raise exceptions.SessionDoesNotExistError(f"there is no session {name!r}")
        return self._sessions[name]

    async def run_in_session(self, action: rex.Action) -> rex.Observation:
        session = self._session(action.session)
        if isinstance(action, rex.BashInterruptAction):
            return await session.interrupt()
        if action.is_interactive_command or action.is_interactive_quit or action.expect:
            return await session.type(action)
        return await session.run(action)

    async def close_session(self, request: rex.CloseSessionRequest) -> rex.CloseSessionResponse:
        session = self._session(request.session)
        del self._sessions[request.session]
        await session.interrupt()
        await session.shell.close()
        return rex.CloseBashSessionResponse()

    async def execute(self, command: rex.Command) -> rex.CommandResponse:
        words = [command.command] if isinstance(command.command, str) else command.command
        result = await self.sandbox.exec(
            ["sh", "-c", *words] if command.shell else words,
            cwd=command.cwd,
            env=command.env,
            timeout=command.timeout,
            merge_stderr=command.merge_output_streams,
        )
        code = _code_of(result, command, command.check)
        stderr = result.stderr_text + notes(result)
        return rex.CommandResponse(stdout=result.stdout_text, stderr=stderr, exit_code=code)

    async def read_file(self, request: rex.ReadFileRequest) -> rex.ReadFileResponse:
        file = io.BytesIO(await self.sandbox.read_file(request.path))
        text = io.TextIOWrapper(file, request.encoding or "utf-8", request.errors).read()
        return rex.ReadFileResponse(content=text)

    async def write_file(self, request: rex.WriteFileRequest) -> rex.WriteFileResponse:
        await self.sandbox.write_file(request.path, request.content)
        return rex.WriteFileResponse()

    async def upload(self, request: rex.UploadRequest) -> rex.UploadResponse:
        report = await self.sandbox.upload(request.source_path, request.target_path)
        if report.withheld:
            said = f"the credentials {report.withheld} were not uploaded; see workspace.include"
            warnings.warn(said, errors.SandboxerWarning, stacklevel=2)
        return rex.UploadResponse()

    async def close(self) -> rex.CloseResponse:
        for name in list(self._sessions):
            await self.close_session(rex.CloseBashSessionRequest(session=name))
        return rex.CloseResponse()


class _Session:
    """A kept shell, and the interactive program that was started from it, if one still runs."""

    def __init__(self, sandbox: AsyncSandbox, shell: AsyncShell) -> None:
        self.sandbox, self.shell = sandbox, shell
        self._program: AsyncProcess | None = None

    async def run(self, action: rex.BashAction) -> rex.BashObservation:
        # SWE-agent tells the model of a syntax error in words of its own, and runs no part of it.
        syntax = await self.sandbox.exec(["bash", "-n"], stdin=action.command)
        if not syntax.ok:
            said = {"bash_stdout": syntax.stdout_text, "bash_stderr": syntax.stderr_text}
            raise exceptions.BashIncorrectSyntaxError(syntax.stderr_text, extra_info=said)
        result = await self.shell.run(action.command, timeout=action.timeout, merge_stderr=True)
        code = _code_of(result, action, action.check == "raise")
        output = result.stdout_text + notes(result)
        return rex.BashObservation(
            output=output, exit_code=None if action.check == "ignore" else code
        )

    async def type(self, action: rex.BashAction) -> rex.BashObservation:
        """Starts a program on a terminal, in the shell's state, or types into it."""
        if self._program is None or await self._program.poll() is not None:
            state = await self.shell.run("export -p; declare -f; printf 'cd %q\\n' \"$PWD\"")
            await self.sandbox.write_file(path := f"/dev/shm/.state-{id(self)}", state.stdout)
            script = f". {path}; rm {path}; stty -echo\n{action.command}"
            self._program = await self.sandbox.spawn(["bash", "-c", script], pty=(24, 80))
        else:
            await self._program.write(action.command + "\n")
        patterns = [] if action.is_interactive_quit else action.expect
        try:
            return await asyncio.wait_for(self._expect(self._program, patterns), action.timeout)
        except asyncio.TimeoutError as error:
            raise _timed_out(action) from error

    async def _expect(self, program: AsyncProcess, patterns: list[str]) -> rex.BashObservation:
        output = b""
        async for chunk in program:
            output = (output + chunk)[-_MAX_SCREEN:]
            text = _ESCAPES.sub("", output.decode(errors="replace"))
            for pattern in patterns:
                if found := re.search(pattern, text):
                    before = text[: found.start()].strip()
                    return rex.BashObservation(output=before, exit_code=0, expect_string=pattern)
        self._program = None
        text = _ESCAPES.sub("", output.decode(errors="replace"))
        return rex.BashObservation(output=text.strip(), exit_code=0)

    async def interrupt(self) -> rex.BashObservation:
        """A command that has timed out is gone already, so this only ends an interactive one."""
        program, self._program = self._program, None
        if program is not None:
            with suppress(errors.ProcessNotFoundError):
                await program.kill()
        return rex.BashObservation(exit_code=0)


def _timed_out(request: rex.Command | rex.BashAction) -> Exception:
    return exceptions.CommandTimeoutError(f"{request.command!r} ran past {request.timeout} seconds")


def _code_of(result: ExecResult, request: rex.Command | rex.BashAction, must_be_ok: bool) -> int:
    if result.outcome == "timed_out":
        raise _timed_out(request)
    code = exit_code(result)
    if must_be_ok and code != 0:
        said = result.stdout_text + result.stderr_text + notes(result)
        cause = f"{request.command!r} failed with exit code {code}:\n{said}"
        raise exceptions.NonZeroExitCodeError(": ".join(filter(None, [request.error_msg, cause])))
    return code
