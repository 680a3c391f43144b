import os
import shlex
import subprocess
from pathlib import Path

import pytest
import trio
from inspect_ai.util import ComposeConfig, ComposeService, SandboxEnvironmentSpec
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from sandboxer.inspect_ai import Config, SandboxerEnvironment

MUST_PASS = 50 + 4


@pytest.fixture
async def sandbox_env(request):
    """An image on the default backend, or another rig's. Some checks need an ordinary user."""
    image = os.environ.get("SANDBOXER_TEST_TASK_IMAGE")
    overrides = {"user": "agent", "limits": {"pids": 512, "memory": "1GiB"}}
    config = Config(image=image, profile=os.environ["SANDBOXER_TEST_PROFILE"], overrides=overrides)
    environments = await SandboxerEnvironment.sample_init("task", config, {})
    yield environments["default"]
    await SandboxerEnvironment.sample_cleanup("task", None, environments, interrupted=False)


async def test_a_compose_file_has_its_default_service_and_the_samples_metadata(image, tmp_path):
    (tmp_path / "compose.yaml").write_text(f"""
services:
  other: {{image: {image}, network_mode: none}}
  agent: {{image: {image}, x-default: true, environment: ["A=${{SAMPLE_METADATA_THE_KEY}}"]}}
""")
    made = await SandboxerEnvironment.sample_init("t", f"{tmp_path}/compose.yaml", {"the key": 7})
    assert list(made) == ["agent", "other"]
    networks = [(await it.sandbox.status()).enforced.network for it in made.values()]
    assert networks == ["internet", "none"]
    await made["agent"].write_file("app/a.txt", "written")
    said = await made["agent"].exec(
        ["sh", "-c", "echo $A $PWD $HF_TOKEN; cat /app/*"], env={"HF_TOKEN": "x"}
    )
    assert said.stdout == "7 / x\nwritten"
    await SandboxerEnvironment.sample_cleanup("t", None, made, interrupted=False)

    local = ComposeConfig(
        services={"default": ComposeService(**{"image": f"{image}-x", "x-local": True})}
    )
    with pytest.raises(Exception, match="there is no image"):
        await SandboxerEnvironment.sample_init("t", local, {})


def test_it_runs_on_trio_and_takes_overrides():
    async def main():
        config = Config(overrides={"env": {"A": "1"}})
        assert len({SandboxEnvironmentSpec("sandboxer", config)}) == 1
        made = await SandboxerEnvironment.sample_init("task", config, {})
        with trio.move_on_after(0.2) as scope:
            await made["default"].exec(["sleep", "60"])
        assert scope.cancelled_caught
        assert (await made["default"].exec(["sh", "-c", "pgrep sleep; echo $A"])).stdout == "1\n"
        await SandboxerEnvironment.sample_cleanup("task", None, made, interrupted=False)

    trio.run(main)


async def test_a_nul_byte_is_the_error_that_inspect_shows_the_model(sandbox_env):
    for call in sandbox_env.exec(["echo", "a\0"]), sandbox_env.read_file("a\0"):
        with pytest.raises(ValueError, match=r"^embedded null byte$"):
            await call


def test_a_sandbox_that_is_not_cleaned_up_can_be_entered(broker, as_python, tmp_path):
    folder = Path(__file__).parents[2] / "examples/harnesses/inspect"
    argv = ["inspect", "eval", "count.py", "--sandbox=sandboxer", "--no-sandbox-cleanup"]
    said = output([*argv, "-T", "samples=1", "--display=plain", f"--log-dir={tmp_path}"], folder)
    [command] = [line.partition(": ")[2] for line in said.splitlines() if "To enter" in line]
    assert output(shlex.split(command), tmp_path, input="wc -l numbers") == "100 numbers\n"
    output(["inspect", "sandbox", "cleanup", "sandboxer"], tmp_path)
    assert broker.list(state="ready") == []


def output(argv, folder, **more):
    return subprocess.run(
        argv, cwd=folder, stdout=subprocess.PIPE, text=True, check=True, **more
    ).stdout
