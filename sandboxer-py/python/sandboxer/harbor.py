"""Harbor's tasks with no Docker: ``harbor run --env sandboxer.harbor:Environment``.

It needs the extra ``sandboxer-py[harbor]``.
"""

from __future__ import annotations

import asyncio
import codecs
import os
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from harbor.constants import MAIN_SERVICE_NAME as MAIN
from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.environments.capabilities import (
    EnvironmentCapabilities,
    EnvironmentResourceCapabilities,
)
from harbor.environments.definition import (
    require_agent_environment_definition,
    should_use_prebuilt_docker_image,
)
from harbor.environments.docker.compose_env import ComposeInfraEnvVars, legacy_log_mount_env_vars
from harbor.environments.options import EnvironmentOptions
from harbor.models.task.config import NetworkMode, NetworkPolicy
from harbor.models.trial.config import ResourceMode
from pydantic import Field

from . import AsyncBroker, AsyncGroup, AsyncSandbox, Identity, Status
from ._tasks import MODELS_MISTAKES, Tables, as_docker, compose_files, exit_code, literal, notes

__all__ = ["Environment", "Options"]

IDENTITY = Identity(actor="harbor", project="harbor")
# All in a task's folder is the task's, and one about a leaked key has such a file.
_WHOLE_TASK = {"workspace": {"include": ["*"]}}
_BUILD = {"group": {"build_network": "internet"}}
# Copies are root's, as those of `docker cp` are.
_ROOT = "0"


class Options(EnvironmentOptions):
    """What ``--environment-kwarg`` takes."""

    profile: str | None = Field(None, description="A profile, in place of one like Docker's.")
    overrides: dict[str, Any] = Field({}, description="Any keys of the profile.")
    keep: bool = Field(False, description="Stop a trial's sandboxes, and keep their files.")


class Environment(BaseEnvironment):
    """A trial's services, as a group. `group` is there from `start` to `stop`."""

    options_model = Options
    options: Options
    group: AsyncGroup | None = None

    @staticmethod
    def type() -> str:
        return "sandboxer"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        fields = EnvironmentCapabilities.model_fields
        allowlists = {name: True for name in fields if name.startswith("network_allowlist")}
        return EnvironmentCapabilities(
            disable_internet=True, dynamic_network_policy=True, docker_compose=True, **allowlists
        )

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(
            cpu_limit=True, memory_limit=True, fractional_cpus=True
        )

    def _validate_definition(self) -> None:
        require_agent_environment_definition(
            self.environment_dir,
            docker_image=self.task_env_config.docker_image,
            extra_docker_compose_paths=self.extra_docker_compose_paths,
        )
        if self._host_mounts:
            raise ValueError("sandboxer mounts nothing of the host's; take out --mounts")

    @property
    def _uses_compose(self) -> bool:
        return bool(self._task_files())

    def _task_files(self) -> list[Path]:
        own = self.environment_dir / "docker-compose.yaml"
        return [*([own] if own.exists() else []), *self.extra_docker_compose_paths]

    async def start(self, force_build: bool) -> None:
        variables = self._startup_env()
        environment = {name: literal(value) for name, value in variables.items()}
        last = {"services": {MAIN: {"environment": environment}}}
        first, own_variables = self._first_file(force_build)
        profile, overrides = self.options.profile, self.options.overrides
        own = (await AsyncBroker().profile(profile))["network"] if profile else {}
        self._widest: dict[str, Any] = own | overrides.get("network", {})
        # What a later phase cannot have stops the trial now.
        for policy in self._phase_network_policies:
            self._network(policy)
        network = {"network": self._network(self.network_policy)}
        with compose_files(first, *self._task_files(), last) as files:
            self.group = await AsyncGroup.up(
                files,
                profile,
                project_dir=self.environment_dir if self.environment_dir.is_dir() else None,
                env=variables | own_variables,
                overrides=as_docker(profile, _WHOLE_TASK, overrides, network, default=_BUILD),
                identity=IDENTITY,
            )
        services = (await self.group.status()).services
        self._at_start: dict[str | None, Status] = {it.service: it for it in services}
        await self._upload_environment_dir_after_start()
        await self.ensure_dirs(self._mount_targets(writable_only=True))

    def _first_file(self, force_build: bool) -> tuple[Tables, dict[str, str]]:
        """What the task's compose file is laid over, and the variables that Harbor gives that."""
        image, folder = self.task_env_config.docker_image, self.environment_dir.resolve()
        if should_use_prebuilt_docker_image(folder, docker_image=image, force_build=force_build):
            main: dict[str, Any] = {"image": literal(image)}
        else:
            main = {"build": {"context": literal(folder)}}
        cpus = self._resource_limit_value("cpu", auto_mode=ResourceMode.LIMIT)
        megabytes = self._resource_limit_value("memory", auto_mode=ResourceMode.LIMIT)
        memory = f"{megabytes}M" if megabytes else None
        main |= {"command": ["sh", "-c", "sleep infinity"], "cpus": cpus, "mem_limit": memory}

        variables = ComposeInfraEnvVars(
            main_image_name=f"hb__{self.environment_id}",
            context_dir=str(folder),
            prebuilt_image_name=image,
            cpus=cpus,
            memory=memory,
        ).to_env_dict()
        variables |= legacy_log_mount_env_vars(self._mounts, host_value="target")
        # Where a file binds the host's folders of logs, its services share volumes instead.
        volumes = {name: name.lower() for name in variables if name.startswith("HOST_")}
        document = {"services": {MAIN: main}, "volumes": dict.fromkeys(volumes.values())}
        return document, variables | volumes

    def _network(self, policy: NetworkPolicy) -> dict[str, Any]:
        """What the task asks for, if the user's own settings let it have that much."""
        is_public = policy.network_mode == NetworkMode.PUBLIC
        listed = self._widest.get("allow", [])
        mode = self._widest.get("mode", "allowlist" if listed else "internet")
        if mode in ("none", "allowlist") and (is_public or set(policy.allowed_hosts) - set(listed)):
            asked = "the internet" if is_public else policy.allowed_hosts
            raise ValueError(f"the task asks for {asked}, and the profile's network is `{mode}`")
        if is_public:
            return {"mode": "internet", "allow": listed}
        # An empty list, so that `none` is left to the services that must never have a way out.
        return {"mode": "allowlist", "allow": policy.allowed_hosts}

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        for name, status in self._at_start.items():
            sandbox = self._sandbox(name)
            if status.enforced.network != "none" and (await sandbox.status()).state == "ready":
                await sandbox.set_network(**self._network(network_policy))

    async def stop(self, delete: bool) -> None:
        group, self.group = self.group, None
        if group is not None and self.options.keep:
            await asyncio.gather(*(sandbox.stop() for sandbox in group.values()))
            self.logger.info(f"The files of {self.session_id} are in {group[MAIN].id}")
        elif group is not None:
            await group.down()

    async def stop_service(self, service: str) -> None:
        await self._sandbox(service).stop()

    def _sandbox(self, service: str | None) -> AsyncSandbox:
        if self.group is None:
            raise RuntimeError("the environment is not running")
        if (service or MAIN) not in self.group:
            raise RuntimeError(f"there is no service {service!r}, only {list(self.group)}")
        return self.group[service or MAIN]

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        cwd, env = cwd or self.task_env_config.workdir, self._merge_env(env)
        argv = ["bash", "-c", command]
        return await self._exec(MAIN, argv, cwd, env, timeout_sec, self._resolve_user(user))

    async def service_exec(
        self,
        command: str,
        *,
        service: str | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        if service is None or service == MAIN:
            return await self.exec(command, cwd, env, timeout_sec, user)
        return await self._exec(service, ["sh", "-c", command], cwd, env, timeout_sec, user)

    async def _exec(
        self,
        service: str,
        argv: list[str],
        cwd: str | None,
        env: dict[str, str] | None,
        timeout: int | None,
        user: str | int | None,
    ) -> ExecResult:
        try:
            result = await self._sandbox(service).exec(
                argv,
                cwd=cwd or self._at_start[service].working_dir,
                env=env,
                timeout=timeout or None,
                user=None if user is None else str(user),
                merge_stderr=True,
                on_stdout=self._listener(),
            )
        except MODELS_MISTAKES as error:
            return ExecResult(stdout=f"{error}\n", return_code=126)
        if result.outcome == "timed_out":
            raise RuntimeError(f"Command timed out after {timeout or result.duration} seconds")
        output = result.stdout_text + notes(result)
        return ExecResult(stdout=output or None, return_code=exit_code(result))

    def _listener(self) -> Callable[[bytes], Awaitable[None]] | None:
        if (callback := self._output_callback()) is None:
            return None
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        return lambda data: callback(decoder.decode(data), "stdout")

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        source = Path(source_path)
        if target_path.endswith("/"):
            target_path += source.name
        await self._sandbox(MAIN).upload(source.resolve(), _inside(target_path), user=_ROOT)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await self._sandbox(MAIN).upload(f"{source_dir}/.", _inside(target_dir), user=_ROOT)

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self.service_download_file(source_path, target_path)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self.service_download_dir(source_dir, target_dir)

    async def service_download_file(
        self, source_path: str, target_path: Path | str, *, service: str | None = None
    ) -> None:
        Path(target_path).parent.mkdir(parents=True, exist_ok=True)
        sandbox = self._sandbox(service)
        await sandbox.download(_inside(source_path), target_path, overwrite=True, user=_ROOT)

    async def service_download_dir(
        self, source_dir: str, target_dir: Path | str, *, service: str | None = None
    ) -> None:
        await self.service_download_file(source_dir, target_dir, service=service)

    async def attach(self) -> None:
        argv = ["-m", "sandboxer", "shell", self._sandbox(MAIN).id, "--actor=harbor"]
        shell = await asyncio.create_subprocess_exec(sys.executable, *argv, "--project=harbor")
        await shell.wait()


def _inside(path: str) -> str:
    """For `docker cp`, a relative path starts at the root."""
    return os.path.join("/", path)
