"""Builds and groups, beside Buildah and `docker compose` in one run: `scripts/bench builds`."""

import asyncio
import os
import subprocess
import tempfile
from pathlib import Path

from turns import Contestant, race

from sandboxer import Broker, Group, Sandbox

BASE = os.environ["SANDBOXER_TEST_BASE"]
SCRATCH = Path(os.environ["SANDBOXER_TEST_PROFILE"]).parent
# Twenty steps, in the mix that tasks' Dockerfiles have.
STEPS = "".join(
    f"WORKDIR /app/{n}\nENV PART={n}\nCOPY src/{n} .\nRUN cat * >all\nRUN wc -c all >size\n"
    for n in range(4)
)
# Docker checks for the first time after one interval, so that is short.
COMPOSE = f"""
x-server: &server
  image: {BASE}
  command: httpd -f -h /etc
  healthcheck: {{test: wget -qO- localhost/group, interval: 100ms}}
  stop_signal: SIGKILL
services:
  db: *server
  web: {{<<: *server, depends_on: [db]}}
  client: {{image: {BASE}, command: sleep 600, depends_on: [web], stop_signal: SIGKILL}}
"""


def run(*argv: str | Path) -> None:
    subprocess.run(argv, capture_output=True, check=True)


def make_context(folder: Path) -> Path:
    for number in range(100):
        path = folder / f"src/{number % 4}/{number}"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(os.urandom(4096))
    (folder / "Dockerfile").write_text(f"FROM {BASE}\n{STEPS}")
    (folder / "compose.yaml").write_text(COMPOSE)
    return folder


async def cold(context: Path) -> None:
    def buildah(*flags: str) -> Contestant:
        argv: list[str | Path] = ["buildah", "build", "--no-cache", *flags, context]
        return Contestant(" ".join(["buildah", *flags]), lambda: run(*argv), 1)

    def empty_the_cache() -> None:
        Broker().prune_images()

    ours = Contestant("sandboxer", lambda: Broker().build_image(context), 1, empty_the_cache)
    await race("A cold build of twenty steps", 7, buildah(), buildah("--layers"), ours)


async def cached(context: Path) -> None:
    made: list[Sandbox] = []
    digest = Broker().build_image(context).digest

    def tidy() -> None:
        while made:
            made.pop().destroy()

    await race(
        "A create, with every step cached",
        20,
        Contestant("on the image", lambda: made.append(Sandbox.create(image=digest)), 5, tidy),
        Contestant("with `build`", lambda: made.append(Sandbox.create(build=context)), 5, tidy),
    )
    tidy()


async def up(context: Path) -> None:
    compose = ["docker", "compose", "--project-directory", str(context)]
    groups: list[Group] = []

    def down() -> None:
        run(*compose, "down")
        while groups:
            groups.pop().down()

    def ours() -> None:
        groups.append(Group.up(context, overrides={"network": {"mode": "internet"}}))

    await race(
        "Three services, up",
        7,
        Contestant("docker compose up -d", lambda: run(*compose, "up", "-d"), 1, down),
        Contestant("docker compose up --wait", lambda: run(*compose, "up", "--wait"), 1, down),
        Contestant("sandboxer", ours, 3, down),
    )
    down()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=SCRATCH) as scratch:
        os.environ["SANDBOXER_STATE_DIR"] = f"{scratch}/state"
        context = make_context(Path(scratch, "context"))
        for part in cold, cached, up:
            asyncio.run(part(context))
