"""Harbor and Inspect beside their own Docker back ends, and a kept shell beside exec."""

import asyncio
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from turns import Contestant, race

from sandboxer import Sandbox

ROOT = Path(__file__).parents[1]
IMAGE = os.environ["SANDBOXER_TEST_TASK_IMAGE"]


def run(program: str, *args: str | Path, must_say: str) -> None:
    argv = [Path(sys.executable).with_name(program), *args]
    said = subprocess.run(argv, capture_output=True, text=True, check=True).stdout
    if must_say not in " ".join(said.split()):
        sys.exit(said)


async def harbor() -> None:
    def on(back_end: str) -> Contestant:
        # With `--no-delete`, Docker keeps the images that it has built.
        args: list[str | Path] = [
            "run",
            "--path",
            ROOT / "tests/harnesses/tasks",
            "--agent=oracle",
            "--yes",
            "--no-delete",
        ]
        return Contestant(
            back_end, lambda: run("harbor", *args, f"--env={back_end}", must_say="1.000"), 1
        )

    await race("Harbor's twelve tasks", 1, on("docker"), on("sandboxer.harbor:Environment"))


async def inspect() -> None:
    shutil.copy(ROOT / "examples/harnesses/inspect/count.py", ".")
    Path("Dockerfile").write_text(f"FROM {IMAGE}\nWORKDIR /app\nRUN seq 100 >numbers\n")

    def evaluate(back_end: str, samples: int) -> None:
        args = ["eval", "count.py", f"--sandbox={back_end}", "-T", f"samples={samples}"]
        run("inspect", *args, "--display=plain", must_say="accuracy 1.000")

    def on(back_end: str) -> Contestant:
        # The round that warms up only has to build the image.
        sizes = iter([1, 100])
        return Contestant(back_end, lambda: evaluate(back_end, next(sizes)), 1)

    await race("Inspect, 100 samples", 1, on("docker"), on("sandboxer"))


async def shell() -> None:
    with Sandbox.create(image=IMAGE) as sandbox, sandbox.shell() as kept:
        await race(
            "One command",
            20,
            Contestant("exec of true", lambda: sandbox.exec(["true"]), 50),
            Contestant("run of true", lambda: kept.run("true"), 50),
            Contestant(
                "exec of bash -c /bin/true", lambda: sandbox.exec(["bash", "-c", "/bin/true"]), 50
            ),
            Contestant("run of /bin/true", lambda: kept.run("/bin/true"), 50),
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(
        dir=Path(os.environ["SANDBOXER_TEST_PROFILE"]).parent
    ) as scratch:
        os.chdir(scratch)
        os.environ["SANDBOXER_STATE_DIR"] = f"{scratch}/.state"
        Path(".dockerignore").write_text("*\n")
        for part in shell, harbor, inspect:
            if part.__name__ in (sys.argv[1:] or [part.__name__]):
                asyncio.run(part())
