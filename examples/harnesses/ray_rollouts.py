"""Episodes in parallel on a Ray cluster: `python ray_rollouts.py IMAGE`.

Each worker prepares one sandbox, and forks it for every episode. A node pulls the image once.
"""

import random
import sys
from collections import Counter

import ray

from sandboxer import Sandbox


class Worker:
    def __init__(self, image: str) -> None:
        # It ends with this process, so a worker that Ray kills leaves nothing running.
        self.start = Sandbox.create(image=image)
        self.start.exec(["sh", "-c", "seq 100 >numbers"]).check()

    def roll_out(self, seed: int) -> tuple[str, bool]:
        """A policy would choose these commands. The reward is for leaving 90 lines."""
        with self.start.fork() as sandbox, sandbox.shell() as shell:
            for line in random.Random(seed).sample(range(1, 101), 10):
                shell.run(f"sed -i '/^{line}$/d' numbers", timeout=10)
            reward = sandbox.read_text("numbers").count("\n") == 90
        return ray.get_runtime_context().get_node_id(), reward


def main(image: str, episodes: int = 40) -> None:
    ray.init()
    actor = ray.remote(num_cpus=1, scheduling_strategy="SPREAD")(Worker)
    workers = [actor.remote(image) for _ in range(int(ray.cluster_resources()["CPU"]))]
    results = ray.get([workers[n % len(workers)].roll_out.remote(n) for n in range(episodes)])
    nodes = Counter(node for node, _ in results)
    print(f"{sum(reward for _, reward in results)} of {episodes} rewarded, on {len(nodes)} nodes")


if __name__ == "__main__":
    main(sys.argv[1])
