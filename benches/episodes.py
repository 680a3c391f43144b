"""One whole job, beside Docker, Podman and nitrobox in one run: `scripts/bench episodes`.

An episode resets the files, runs twenty commands, and takes a patch of what they changed.
It draws `docs/episodes.svg`.
"""

import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import chart
import nitrobox

from sandboxer import Broker, Sandbox

IMAGE = "localhost/sandboxer-test/episodes"
SCRATCH = Path(os.environ["SANDBOXER_TEST_PROFILE"]).parent
FILES, TURNS = 200, 10

# An agent's first moves. The first one fails unless the reset has undone the last episode.
COMMANDS = [
    "test ! -e notes.md && test ! -e /tmp/log && grep -q 'return 7$' src/7.py",
    "pwd",
    "ls",
    "ls -l src | head",
    "cat src/1.py",
    "grep -rn 'return 7$' src",
    "find . -name '1*.py' | wc -l",
    "head -n 5 src/7.py",
    "sed -i 's/return 7$/return 8/' src/7.py",
    "cat src/7.py",
    "echo '# Notes' >notes.md",
    "mkdir tests",
    "cp src/7.py tests/test_7.py",
    "wc -l src/*.py | tail -n 1",
    "date >/tmp/log",
    "rm src/9.py",
    "sort src/2.py | uniq -c",
    "echo 'Fixed 7.' >>notes.md",
    "diff src/7.py tests/test_7.py",
    "tail notes.md",
]
GIT_DIFF = "git add -N . && git diff --no-renames HEAD"

# It would ask Docker and a registry about the name of its root folder.
nitrobox.sandbox._apply_image_defaults = lambda config: None


class Player(NamedTuple):
    reset: Callable[[], object]
    run: Callable[[str], object]
    patch: Callable[[], str]
    close: Callable[[], object]


def host(*argv: str | Path) -> str:
    return subprocess.run(argv, capture_output=True, check=True, text=True).stdout


def make_root_tar() -> Path:
    """The rig's Debian, with a small repository in `/app`."""
    app, tar = SCRATCH / "app", SCRATCH / "episodes.tar"
    (app / "src").mkdir(parents=True)
    for number in range(FILES):
        body = "".join(f"    step({line})\n" for line in range(40))
        (app / f"src/{number}.py").write_text(f"def f():\n{body}    return {number}\n")
    for command in ("init -q", "add .", "commit -qm first", "gc -q"):
        host("git", "-C", app, "-c", "user.name=b", "-c", "user.email=b@b", *command.split())
    shutil.copy(os.environ["SANDBOXER_TEST_ROOT_TAR"], tar)
    with tarfile.open(tar, "a") as archive:
        archive.add(app, "app")
    return tar


def with_sandboxer(tar: Path) -> Player:
    Broker().import_image(tar, name=IMAGE)
    sandbox = Sandbox.create(image=IMAGE, overrides={"pull": "never", "workspace": {"dir": "/app"}})
    return Player(
        sandbox.rollback_to_start,
        lambda command: sandbox.exec(["sh", "-c", command]).check(),
        lambda: sandbox.diff().patch.decode(),
        sandbox.destroy,
    )


def with_nitrobox(tar: Path) -> Player:
    root = SCRATCH / "nitrobox-root"
    root.mkdir()
    host("tar", "-xf", tar, "-C", root)
    folders = {"env_base_dir": f"{SCRATCH}/nitrobox", "rootfs_cache_dir": f"{SCRATCH}/cache"}
    config = nitrobox.SandboxConfig(str(root), working_dir="/app", net_isolate=True, **folders)
    box = nitrobox.Sandbox(config, name="episodes")

    def run(command: str) -> str:
        output, code = box.run(command)
        assert code == 0, (command, output)
        return str(output)

    return Player(box.reset, run, lambda: run(f"({GIT_DIFF}) | cat"), box.delete)


def with_engine(engine: str, tar: Path) -> Player:
    host(engine, "import", tar, IMAGE)

    def remove() -> None:
        host(engine, "rm", "--force", *(["--time=0"] if engine == "podman" else []), "episode")

    def start() -> None:
        flags = ["--detach", "--pull=never", "--network=none", "--workdir=/app", "--name=episode"]
        host(engine, "run", *flags, IMAGE, "sleep", "infinity")

    def run(command: str) -> str:
        return host(engine, "exec", "episode", "sh", "-c", command)

    def reset() -> None:
        remove()
        start()

    start()
    return Player(reset, run, lambda: run(GIT_DIFF), remove)


def episode(player: Player) -> list[float]:
    """The seconds that its reset, its commands and its patch took."""
    times = [time.perf_counter()]
    player.reset()
    times.append(time.perf_counter())
    for command in COMMANDS:
        player.run(command)
    times.append(time.perf_counter())
    patch = player.patch()
    times.append(time.perf_counter())
    assert all(part in patch for part in ("+    return 8", "+Fixed 7.", "deleted file")), patch
    return [end - start for start, end in pairwise(times)]


def main(episodes: int, of_an_engine: int) -> None:
    tar = make_root_tar()
    players = {
        "sandboxer": (with_sandboxer(tar), episodes),
        "nitrobox": (with_nitrobox(tar), episodes),
        "Docker": (with_engine("docker", tar), of_an_engine),
        "Podman": (with_engine("podman", tar), of_an_engine),
    }
    times: dict[str, list[list[float]]] = {name: [] for name in players}
    for player, _ in players.values():
        episode(player)
    os.sync()
    for _ in range(TURNS):
        for name, (player, count) in players.items():
            # An engine goes on working for a while after its command has returned.
            time.sleep(0.5)
            times[name] += [episode(player) for _ in range(count // TURNS)]

    rates = {name: len(own) / sum(map(sum, own)) for name, own in times.items() if own}
    print(f"{'':10} episodes   a second    ratio   mean ms: reset, commands, patch")
    for name, rate in rates.items():
        parts = (f"{1e3 * sum(it) / len(it):.1f}" for it in zip(*times[name], strict=True))
        ratio = rates["sandboxer"] / rate
        print(f"{name:10} {len(times[name]):8} {rate:10.2f} {ratio:8.2f}  ", *parts)
    for player, _ in players.values():
        player.close()
    title = "Episodes a second: a reset, twenty commands and a diff"
    (Path(__file__).parents[1] / "docs/episodes.svg").write_text(chart.draw_bars(title, rates))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=SCRATCH) as state:
        os.environ["SANDBOXER_STATE_DIR"] = state
        # An engine takes seconds for each, so it gets fewer unless an argument says how many.
        main(200, int(sys.argv[1]) if sys.argv[1:] else 20)
