"""The mode `internet`, beside pasta and slirp4netns in one run: `scripts/bench network`.

Arguments name the parts to run: speed, create and idle.
"""

import asyncio
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import scale
from turns import Contestant, race

from sandboxer import Sandbox

PYTHON = ["/usr/bin/python3", "-ISc"]
SERVER = "44.128.0.10"
DOWNLOAD = f"""
import socket
peer, buffer, left = socket.create_connection(("{SERVER}", 19)), bytearray(1 << 20), 1 << 30
peer.sendall(b"1024\\n")
while length := peer.recv_into(buffer):
    left -= length
assert left == 0
"""
CONNECTIONS = f"""
import socket
for _ in range(1000):
    with socket.create_connection(("{SERVER}", 13)) as peer:
        assert peer.recv(99) == b"hello\\n"
"""

# Each is followed by the path of a network namespace. Both get their fastest MTU.
PEERS = {
    "pasta": "pasta -qf --runas 0 --config-net -t none -u none -T none -U none --netns {}",
    "slirp4netns": "slirp4netns --configure --mtu 65520 --netns-type path {} tap0",
}


def ours(mode: str = "internet") -> Sandbox:
    return Sandbox.create(overrides={"network": {"mode": mode}})


@contextlib.contextmanager
def network_by(peer: str) -> Iterator[list[str]]:
    """Gives what runs a command in a network namespace that `peer` serves."""
    subprocess.run(["ip", "netns", "add", peer], check=True)
    path = f"/run/netns/{peer}"
    enter = ["nsenter", f"--net={path}"]
    with subprocess.Popen(PEERS[peer].format(path).split(), stdout=subprocess.DEVNULL) as server:
        while server.poll() is None and not subprocess.check_output([*enter, "ip", "route"]):
            time.sleep(0.1)
        try:
            yield enter
        finally:
            server.terminate()


async def speed() -> None:
    def outside(name: str, argv: list[str]) -> Contestant:
        return Contestant(name, lambda: subprocess.run(argv, check=True), 1)

    def inside(sandbox: Sandbox, argv: list[str]) -> Contestant:
        return Contestant("sandboxer", lambda: sandbox.exec(argv).check(), 1)

    with ours() as sandbox, network_by("pasta") as pasta, network_by("slirp4netns") as slirp:
        for title, script in ("A download of 1 GiB", DOWNLOAD), ("1,000 connections", CONNECTIONS):
            argv = [*PYTHON, script]
            await race(
                title,
                9,
                inside(sandbox, argv),
                outside("pasta", [*pasta, *argv]),
                outside("slirp4netns", [*slirp, *argv]),
                outside("no sandbox", argv),
            )


async def create() -> None:
    made: list[Sandbox] = []

    def tidy() -> None:
        if made:
            made.pop().destroy()
            # The kernel takes a network namespace apart afterwards.
            time.sleep(0.05)

    def contestant(mode: str) -> Contestant:
        return Contestant(mode, lambda: made.append(ours(mode)), 5, tidy)

    await race("Create", 30, contestant("none"), contestant("internet"))
    tidy()


async def idle() -> None:
    print(f"\n{'500 idle sandboxes':20} {'KiB each':>9} {'ms of processor in 10 s':>24}")
    for mode in "none", "internet":
        time.sleep(5)
        before = scale.kib("/proc/meminfo")
        with contextlib.ExitStack() as stack:
            for _ in range(500):
                stack.enter_context(ours(mode)).exec(["/bin/true"]).check()
            time.sleep(5)
            names = Path("/proc").glob("[0-9]*/comm")
            pids = [int(it.parent.name) for it in names if it.read_text().startswith("sandboxer-")]
            busy = scale.nanoseconds_run([*pids])
            time.sleep(10)
            busy, after = scale.nanoseconds_run([*pids]) - busy, scale.kib("/proc/meminfo")
        each = sum(after[name] - before[name] for name in scale.IN_USE) // 500
        print(f"{mode:20} {each:9} {busy / 1e6:24.1f}")


PARTS = {"speed": speed, "create": create, "idle": idle}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as state:
        os.environ["SANDBOXER_STATE_DIR"] = state
        for part in sys.argv[1:] or PARTS:
            asyncio.run(PARTS[part]())
