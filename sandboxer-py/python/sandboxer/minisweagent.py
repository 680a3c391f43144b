"""mini-swe-agent with no Docker: ``mini --environment-class sandboxer.minisweagent.Environment``.

``python -m sandboxer.minisweagent`` is its SWE-bench runner, with the same options. It needs the
extra ``sandboxer-py[mini-swe-agent]``.
"""

from __future__ import annotations

import os
import platform
import weakref
from typing import Any

from minisweagent.exceptions import Submitted
from pydantic import BaseModel

from . import Identity, Sandbox
from ._tasks import INTERNET, MODELS_MISTAKES, as_docker, exit_code, notes

__all__ = ["Config", "Environment"]

IDENTITY = Identity(actor="mini-swe-agent", project="mini-swe-agent")
_SUBMIT = "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"


class Config(BaseModel, extra="forbid"):
    """The keys of its Docker environment that apply here, and some of `Sandbox.create`."""

    image: str | None = None
    cwd: str = ""
    env: dict[str, str] = {}
    forward_env: list[str] = []
    timeout: int = 30
    container_timeout: str = "2h"
    interpreter: list[str] = ["bash", "-lc"]

    profile: str | None = None
    repo: str | None = None
    build: str | None = None
    overrides: dict[str, Any] = {}


class Environment:
    """The agent's view of `sandbox`.

    The runners never call `cleanup`, so dropping this does the same. A sandbox with a `repo` is
    then only stopped, since the agent's work is nowhere else.
    """

    def __init__(self, **settings: Any) -> None:
        self.config = config = Config(**settings)
        if not (config.image or config.build or config.repo):
            cause = "the environment has no image, and no `build` or `repo`"
            raise ValueError(f"{cause}; for SWE-bench, run `python -m sandboxer.minisweagent`")
        # `docker run -w` makes the folder.
        folder = {"workspace": {"dir": config.cwd}} if config.cwd.strip("/") else None
        lifetime = {"ttl": config.container_timeout}
        self.sandbox = Sandbox.create(
            config.profile,
            image=config.image,
            build=config.build,
            repo=config.repo,
            overrides=as_docker(
                config.profile, folder, config.overrides, default=INTERNET | lifetime
            ),
            identity=IDENTITY,
        )
        self.cleanup = weakref.finalize(self, _end, self.sandbox, config.repo, os.getpid())

    def execute(
        self, action: dict[str, Any], cwd: str = "", *, timeout: int | None = None
    ) -> dict[str, Any]:
        config = self.config
        forwarded = {name: os.environ[name] for name in config.forward_env if name in os.environ}
        try:
            result = self.sandbox.exec(
                [*config.interpreter, action.get("command", "")],
                cwd=cwd or config.cwd or ("/" if config.image and not config.repo else None),
                env=forwarded | config.env,
                timeout=timeout or config.timeout,
                merge_stderr=True,
            )
        except MODELS_MISTAKES as error:
            return _not_finished("", type(error).__name__, str(error))
        if result.outcome == "timed_out":
            cause = f"the command timed out after {timeout or config.timeout} seconds"
            return _not_finished(result.stdout_text, "TimeoutExpired", cause)

        first, _, submission = result.stdout_text.lstrip().partition("\n")
        if result.ok and first.strip() == _SUBMIT:
            extra = {"exit_status": "Submitted", "submission": submission}
            raise Submitted({"role": "exit", "content": submission, "extra": extra})
        output = result.stdout_text + notes(result)
        return {"output": output, "returncode": exit_code(result), "exception_info": ""}

    def get_template_vars(self, **more: Any) -> dict[str, Any]:
        return self.config.model_dump() | platform.uname()._asdict() | more

    def serialize(self) -> dict[str, Any]:
        settings = self.config.model_dump(mode="json")
        kind = "sandboxer.minisweagent.Environment"
        return {"info": {"config": {"environment": settings, "environment_type": kind}}}


def _not_finished(output: str, kind: str, cause: str) -> dict[str, Any]:
    return {
        "output": output,
        "returncode": -1,
        "exception_info": f"The command did not finish: {cause}",
        "extra": {"exception_type": kind, "exception": cause},
    }


def _end(sandbox: Sandbox, repo: str | None, creator: int) -> None:
    if os.getpid() != creator:
        return
    if repo is None:
        sandbox.destroy()
    else:
        sandbox.stop()
        who = f"--actor={IDENTITY.actor} --project={IDENTITY.project}"
        print(f"To bring the agent's work to {repo}: sandboxer apply {sandbox.id} {who}")


def _run_swebench() -> None:
    """Its runner gives an instance's image only to the environments that it knows by name."""
    from minisweagent.run.benchmarks import swebench

    theirs = swebench.get_sb_environment

    def as_for_docker(config: dict[str, Any], instance: dict[str, Any]) -> object:
        settings = config.get("environment", {}) | {"environment_class": "docker"}
        return theirs(config | {"environment": settings}, instance)

    def ours(settings: dict[str, Any]) -> Environment:
        return Environment(**{k: v for k, v in settings.items() if k != "environment_class"})

    vars(swebench).update(get_sb_environment=as_for_docker, get_environment=ours)
    swebench.app()


if __name__ == "__main__":
    _run_swebench()
