"""Twelve tasks: each true solution scores 1 and doing nothing 0, here and on Harbor's Docker."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from harbor.models.task.config import EnvironmentConfig, NetworkPolicy
from harbor.models.trial.paths import TrialPaths

from sandboxer import SandboxerError
from sandboxer.harbor import Environment

TASKS = Path(__file__).with_name("tasks")
BACK_ENDS = ["sandboxer.harbor:Environment"] + ["docker"] * (
    "SANDBOXER_TEST_HAS_DOCKER" in os.environ
)
MUST_PASS = 2 * len(BACK_ENDS) + 2


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize(("agent", "reward"), [("oracle", 1), ("nop", 0)])
def test_the_tasks_score_as_they_should(image, back_end, agent, reward, tmp_path, broker):
    argv = ["harbor", "run", "--path", TASKS, "--agent", agent, "--env", back_end, "--yes"]
    subprocess.run([*argv, "--jobs-dir", tmp_path, "--quiet"], check=True)
    trials = [json.loads(path.read_text()) for path in tmp_path.glob("*/*/result.json")]
    outcomes = {
        it["task_name"]: it["exception_info"] or it["verifier_result"]["rewards"] for it in trials
    }
    assert outcomes == {task.name: {"reward": reward} for task in TASKS.iterdir()}
    assert len(outcomes) == 12
    assert broker.list(state="ready") == []


def environment_of(task, tmp_path, **more):
    paths, config = TrialPaths(tmp_path), EnvironmentConfig(memory_mb=100, cpus=0.5)
    return Environment(TASKS / task / "environment", task, "trial", paths, config, **more)


async def test_the_network_follows_the_policy_of_each_phase(image, tmp_path):
    closed = NetworkPolicy(network_mode="no-network")
    environment = environment_of("two-services", tmp_path, network_policy=closed)
    await environment.start(force_build=False)
    refused = await environment.exec("curl -sf store:8000/code && curl -sf allowed.test")
    assert refused.stdout.startswith("4711") and "allowed.test" in refused.stdout
    for policy, expected in [
        (NetworkPolicy(network_mode="allowlist", allowed_hosts=["*.test"]), ["*.test"]),
        (NetworkPolicy(), []),
        (closed, []),
    ]:
        await environment.set_network_policy(policy)
        for status in (await environment.group.status()).services:
            assert status.enforced.allow == expected
            assert (status.enforced.network == "internet") == (policy == NetworkPolicy())
    await environment.stop(delete=True)
    with pytest.raises(ValueError, match="asks for the internet"):
        await environment_of("two-services", tmp_path, profile="agent-dev").start(force_build=False)


async def test_a_fault_of_the_sandbox_is_no_result_of_the_command(image, tmp_path):
    environment = environment_of("two-services", tmp_path)
    await environment.start(force_build=False)
    limits = (await environment.group["main"].status()).enforced.limits
    assert (limits.memory, limits.cpus) == (100 << 20, 0.5)
    hungry = await environment.exec("python3 -c 'b\"x\" * (1 << 30)'")
    assert hungry.return_code == 137 and "out_of_memory" in hungry.stdout
    with pytest.raises(RuntimeError, match="timed out"):
        await environment.exec("sleep 60", timeout_sec=1)
    assert (await environment.service_exec("pwd", service="store")).stdout == "/srv\n"
    await environment.stop_service("store")
    await environment.service_download_file("/srv/code", tmp_path / "code", service="store")
    assert (tmp_path / "code").read_text() == "4711\n"
    with pytest.raises(SandboxerError, match="has stopped"):
        await environment.service_exec("true", service="store")
    await environment.stop(delete=True)
