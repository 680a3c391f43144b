import gc
import json
import subprocess
import sys
from pathlib import Path

import pytest

from sandboxer import SandboxerError
from sandboxer.minisweagent import Environment

SCRIPTED = Path(__file__).parents[2] / "examples/harnesses/scripted_model.yaml"
MUST_PASS = 3


def test_its_swebench_runner_gives_each_instance_its_image(image, tmp_path, broker):
    instance = {"instance_id": "one", "image_name": image, "problem_statement": "Count."}
    (tmp_path / "set").mkdir()
    (tmp_path / "set/test.jsonl").write_text(json.dumps(instance))
    argv = [sys.executable, "-m", "sandboxer.minisweagent", "--subset=set", "--split=test"]
    subprocess.run(
        [*argv, "-c", "swebench.yaml", "-c", SCRIPTED, "-o", "out"], cwd=tmp_path, check=True
    )
    patch = json.loads((tmp_path / "out/preds.json").read_text())["one"]["model_patch"]
    assert patch == "100 numbers\n"
    [status] = broker.list(project="mini-swe-agent")[-1:]
    assert (status.state, status.workdir) == ("destroyed", "/testbed") and status.enforced.image


def test_the_model_hears_of_its_own_mistakes_and_of_no_others(image):
    with pytest.raises(ValueError, match="no image"):
        Environment(cwd="/testbed")
    environment = Environment(image=image, env={"HF_TOKEN": "x"})
    assert environment.execute({"command": "echo $PWD $HF_TOKEN; exit 3"})["output"] == "/ x\n"
    slow = environment.execute({"command": "echo begun; sleep 60"}, timeout=1)
    assert (slow["output"], slow["returncode"]) == ("begun\n", -1)
    assert "NUL" in environment.execute({"command": "a\0"})["exception_info"]
    environment.sandbox.stop()
    with pytest.raises(SandboxerError, match="has stopped"):
        environment.execute({"command": "true"})


def test_the_work_on_a_repo_outlasts_the_environment(tmp_path):
    environment = Environment(repo=str(tmp_path))
    environment.execute({"command": "touch new"})
    sandbox = environment.sandbox
    del environment
    gc.collect()
    assert sandbox.status().state == "stopped"
    assert [change.path for change in sandbox.diff().changes] == ["new"]
