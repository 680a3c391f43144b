"""Images on `namespace`, beside Podman, Docker and nitrobox in one run: `scripts/bench images`.

Arguments name the parts to run: life, rollback, exec, output, fork, pull and idle.
"""

import asyncio
import io
import os
import subprocess
import sys
import tarfile
import tempfile
from functools import cache
from pathlib import Path

import nitrobox
import scale
import streams
from turns import Contestant, race

from sandboxer import Broker, Sandbox

IMAGE = "localhost/sandboxer-test/debian"
TRUE = ["/bin/true"]
CHANGE = "echo changed >/etc/motd; echo new >/tmp/new"
SCRATCH = Path(os.environ["SANDBOXER_TEST_PROFILE"]).parent

# It would ask Docker and a registry about the name of its root folder.
nitrobox.sandbox._apply_image_defaults = lambda config: None


def run(*argv: str | Path) -> None:
    subprocess.run(argv, capture_output=True, check=True)


def ours(image: str = IMAGE) -> Sandbox:
    return Sandbox.create(image=image, overrides={"pull": "never"})


@cache
def nitrobox_root() -> Path:
    root = SCRATCH / "nitrobox-root"
    root.mkdir()
    run("tar", "-xf", os.environ["SANDBOXER_TEST_ROOT_TAR"], "-C", root)
    return root


def theirs() -> nitrobox.Sandbox:
    folders = {"env_base_dir": f"{SCRATCH}/nitrobox", "rootfs_cache_dir": f"{SCRATCH}/cache"}
    config = nitrobox.SandboxConfig(image=str(nitrobox_root()), net_isolate=True, **folders)
    return nitrobox.Sandbox(config, name="bench")


async def life() -> None:
    def with_ours() -> None:
        with ours() as sandbox:
            sandbox.exec(TRUE).check()

    def with_nitrobox() -> None:
        with theirs() as box:
            assert box.run(TRUE)[1] == 0

    def with_engine(command: str) -> Contestant:
        return Contestant(command, lambda: run(*command.split(), "--pull=never", IMAGE, *TRUE), 2)

    await race(
        "Create, exec, destroy",
        20,
        Contestant("sandboxer", with_ours, 10),
        Contestant("nitrobox", with_nitrobox, 10),
        with_engine("podman run --rm"),
        with_engine("podman run --rm --network=none"),
        with_engine("docker run --rm"),
    )


async def rollback() -> None:
    with ours() as sandbox, theirs() as box:

        def change() -> None:
            sandbox.exec(["sh", "-c", CHANGE]).check()

        await race(
            "Rollback to the start, after a small change",
            20,
            Contestant("sandboxer", sandbox.rollback_to_start, 10, change),
            Contestant("nitrobox reset", box.reset, 10, lambda: box.run(CHANGE)),
        )


async def warm_exec() -> None:
    with Sandbox.create() as plain, ours() as sandbox:
        await race(
            "Warm exec of /bin/true",
            30,
            Contestant("with no image", lambda: plain.exec(TRUE).check(), 100),
            Contestant("on an image", lambda: sandbox.exec(TRUE).check(), 100),
        )


async def output() -> None:
    with ours() as sandbox:
        await streams.output(sandbox)


def image_of(files: int) -> str:
    """Imports an image with BusyBox and this many other files."""
    path, name = SCRATCH / "files.tar", f"localhost/files:{files}"
    with tarfile.open(path, "w") as archive:
        archive.add(Path("/bin/busybox").resolve(), "busybox")
        for number in range(files):
            entry = tarfile.TarInfo(f"usr/{number // 100}/{number}")
            entry.size = 100
            archive.addfile(entry, io.BytesIO(bytes(entry.size)))
    Broker().import_image(path, name=name)
    return name


async def fork() -> None:
    forks: list[Sandbox] = []

    def contestant(name: str, sandbox: Sandbox) -> Contestant:
        def prepare() -> None:
            while forks:
                forks.pop().destroy()
            sandbox.write_file("changed", os.urandom(100))

        return Contestant(name, lambda: forks.append(sandbox.fork()), 5, prepare)

    with ours(image_of(1000)) as small, ours(image_of(100_000)) as large:
        contestants = contestant("1,000 files", small), contestant("100,000 files", large)
        await race("Fork, after a small change", 20, *contestants)
        forks.pop().destroy()


async def pull() -> None:
    name = f"{os.environ['SANDBOXER_TEST_REGISTRY']}/sandboxer-test/debian"
    store = SCRATCH / "pulled"
    podman = ["podman", f"--root={store}", f"--runroot={store}/run"]

    def empty() -> None:
        subprocess.run(["umount", store / "overlay"], capture_output=True, check=False)
        run("rm", "-rf", store)
        os.sync()

    await race(
        "Pull and unpack, from a registry on loopback",
        5,
        Contestant("podman pull", lambda: run(*podman, "pull", name), 1, empty),
        Contestant("sandboxer", lambda: Broker(store).pull_image(name), 1, empty),
    )


async def idle() -> None:
    scale.crowd(ours)


PARTS = {"life": life, "rollback": rollback, "exec": warm_exec, "output": output}
PARTS |= {"fork": fork, "pull": pull, "idle": idle}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=SCRATCH) as state:
        os.environ["SANDBOXER_STATE_DIR"] = state
        Broker().import_image(os.environ["SANDBOXER_TEST_IMAGE_ARCHIVE"])
        for part in sys.argv[1:] or PARTS:
            asyncio.run(PARTS[part]())
