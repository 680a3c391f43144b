"""Runs the example for Ray on two local nodes, each with a state directory of its own."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from ray.cluster_utils import Cluster

EXAMPLE = Path(__file__).parents[1] / "examples/harnesses/ray_rollouts.py"

with tempfile.TemporaryDirectory() as scratch:
    cluster = Cluster()
    for node in "ab":
        os.environ["SANDBOXER_STATE_DIR"] = f"{scratch}/{node}"
        cluster.add_node(num_cpus=1, include_dashboard=False, object_store_memory=100 << 20)
    argv = [sys.executable, EXAMPLE, os.environ["SANDBOXER_TEST_TASK_IMAGE"]]
    env = {**os.environ, "RAY_ADDRESS": cluster.address}
    said = subprocess.run(argv, env=env, stdout=subprocess.PIPE, text=True, check=True).stdout
    cluster.shutdown()
    print(said)
    assert "40 of 40 rewarded, on 2 nodes" in said
    assert all(list(Path(scratch, node).glob("sandboxes/sbx-*")) for node in "ab")
