"""`ids = "emulated"` beside `range`, and beside proot and fakeroot: `scripts/bench ids`.

Those two run in the sandbox that has a range, so that all have the same files.
"""

import asyncio
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from turns import Contestant, race

from sandboxer import Broker, Sandbox, Snapshot

INSTALL = "DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends"
TOOLS = "gcc libc6-dev libpython3.11-testsuite fakeroot proot"
PREPARE = f"""
    echo 'deb [trusted=yes] file:/packages ./' >/etc/apt/sources.list; apt-get -qq update
    {INSTALL} {TOOLS}; tar -xf /sources/*.tar.gz --strip-components=1 -C /sources
"""

# Each has a title, an argv or a line of shell, and the number of runs in a turn.
WORK = {
    "exec": ("A warm exec", ["/bin/true"], 50),
    "apt": ("Installing nginx, sshd and sudo", f"{INSTALL} nginx-light openssh-server sudo", 1),
    "python": ("Two of Python's own test modules", "python3 -m test test_json test_argparse", 1),
    "c": ("Compiling Brotli", "cd /sources/c; gcc -Iinclude -o brotli */*.c -lm", 1),
}
CONTESTANTS: list[tuple[str, str, list[str], str]] = [
    ("range", "range", [], "root"),
    ("emulated", "emulated", [], "root"),
    ("proot", "range", ["proot", "--root-id"], "root"),
    ("fakeroot", "range", ["fakeroot"], "root"),
    ("emulated, as a user", "emulated", [], "nobody"),
]


def prepare(ids: str, sources: Path) -> Snapshot:
    with Sandbox.create(image="bench", overrides={"pull": "never", "ids": ids}) as sandbox:
        sandbox.upload(os.environ["SANDBOXER_TEST_BENCH_PACKAGES"], "/packages")
        sandbox.upload(sources, "/sources")
        sandbox.exec(["sh", "-ec", f"{PREPARE} chmod 777 /sources/c /workspace"]).check()
        return sandbox.snapshot()


class Runner:
    """One contestant, which starts each turn in a new sandbox."""

    def __init__(self, snapshot: Snapshot, argv: list[str], user: str, streak: int) -> None:
        self.snapshot, self.argv, self.user, self.streak = snapshot, argv, user, streak
        self.sandbox = Sandbox.create(snapshot=snapshot)
        self.runs = 0

    def prepare(self) -> None:
        if self.runs and self.runs % self.streak == 0:
            self.sandbox.destroy()
            self.sandbox = Sandbox.create(snapshot=self.snapshot)
        self.runs += 1

    def run(self) -> None:
        self.sandbox.exec(self.argv, user=self.user).check()


async def main(scratch: Path) -> None:
    os.environ["SANDBOXER_STATE_DIR"] = str(scratch / "state")
    Broker().import_image(os.environ["SANDBOXER_TEST_IMAGE_ARCHIVE"], name="bench")
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--no-binary=:all:"]
    subprocess.run([*pip, "--dest", scratch / "sources", "brotli==1.1.0"], check=True)
    snapshots = {ids: prepare(ids, scratch / "sources") for ids in ("range", "emulated")}

    for key in sys.argv[1:] or WORK:
        title, command, streak = WORK[key]
        argv = ["sh", "-ec", command] if isinstance(command, str) else list(command)
        runners = {
            name: Runner(snapshots[ids], [*prefix, *argv], user, streak)
            for name, ids, prefix, user in CONTESTANTS
            if user == "root" or key != "apt"
        }
        contestants = [Contestant(name, it.run, streak, it.prepare) for name, it in runners.items()]
        await race(title, 3 if streak == 1 else 10, *contestants)
        for runner in runners.values():
            runner.sandbox.destroy()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        asyncio.run(main(Path(name)))
