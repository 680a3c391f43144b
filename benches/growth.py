"""Each verb at its usual size and at ten times that: `scripts/bench growth`.

A ratio near 10 is linear, and one near 1 is constant. Arguments name the parts to run.
"""

import io
import json
import os
import random
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path

from sandboxer import Broker, Sandbox

times: dict[str, list[float]] = {}


@contextmanager
def timed(verb: str) -> Iterator[None]:
    started = time.perf_counter()
    yield
    times.setdefault(verb, []).append(1e3 * (time.perf_counter() - started))


def git(repo: Path, *commands: str) -> None:
    for command in commands:
        argv = ["git", "-c", "user.name=b", "-c", "user.email=b@b", "-c", "gc.auto=0"]
        subprocess.run([*argv, *command.split()], cwd=repo, check=True, stdout=subprocess.DEVNULL)


def files(count: int, scratch: Path) -> None:
    repo, broker = scratch / "repo", Broker()
    for number in range(count):
        path = repo / f"src/{number // 20}/{number}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(f"line_{line} = {number}\n" for line in range(40)))
    git(repo, "init -q", "add .", "commit -qm first", "gc -q")
    with timed("cp -a, to compare"):
        subprocess.run(["cp", "-a", repo, scratch / "copy"], check=True)
    with timed("create"):
        sandbox = Sandbox.create(repo=repo)
    sandbox.exec(["sh", "-c", "find src -name '*0.py' | xargs sed -i '1s/^/#/'"]).check()
    with timed("diff of a tenth, with its patch"):
        diff = sandbox.diff()
        assert diff.patch
    with timed("apply"):
        diff.apply()
    with timed("undo"):
        broker.undo(repo)
    for path in repo.glob("src/*/*0.py"):
        path.write_text(path.read_text() + "last = 1\n")
    with timed("sync, merging a tenth"):
        sandbox.sync(merge=True)
    with timed("snapshot"):
        snapshot = sandbox.snapshot()
    with timed("rollback"):
        sandbox.rollback(snapshot)
    with timed("rollback_to_start"):
        sandbox.rollback_to_start()
    with timed("fork"):
        fork = sandbox.fork()
    with timed("export_snapshot"):
        broker.export_snapshot(snapshot, scratch / "file")
    with timed("import_snapshot"):
        Broker(scratch / "other").import_snapshot(scratch / "file")
    with timed("download"):
        sandbox.download("src", scratch / "out")
    with timed("upload"):
        sandbox.upload(scratch / "out", "in")
    with timed("stop"):
        sandbox.stop()
    with timed("gc, which spares it"):
        assert broker.gc(older_than=0).spared
    with timed("resume"):
        sandbox.resume()
    with timed("destroy"):
        fork.destroy()
    sandbox.destroy()


def lines(count: int, scratch: Path) -> None:
    """A file of random 0s and 1s that is made anew: the worst case for a diff."""
    seeded, repo = random.Random(1), scratch / "repo"
    old, new = ("".join(seeded.choices(["0\n", "1\n"], k=count)) for _ in range(2))
    repo.mkdir()
    (repo / "bits").write_text(f"top\nkept\n{old}")
    git(repo, "init -q", "add .", "commit -qm first")
    with Sandbox.create(repo=repo) as sandbox:
        sandbox.write_file("bits", f"top\nkept\n{new}")
        with timed("patch"):
            assert sandbox.diff().patch
        (repo / "bits").write_text(f"edited\nkept\n{old}")
        with timed("apply, merging"):
            sandbox.diff().apply(merge=True)
    with timed("git diff, to compare"):
        git(repo, "diff")


def layers(count: int, scratch: Path) -> None:
    def add(archive: tarfile.TarFile, name: str, data: bytes) -> None:
        entry = tarfile.TarInfo(name)
        entry.size = len(data)
        archive.addfile(entry, io.BytesIO(data))

    broker, tars = Broker(), []
    for number in range(count):
        with tarfile.open(fileobj=(layer := io.BytesIO()), mode="w") as archive:
            for file in range(50):
                add(archive, f"opt/{number}/{file}", b"contents")
        tars.append(layer.getvalue())
    digests = [f"sha256:{sha256(layer).hexdigest()}" for layer in tars]
    rootfs = {"type": "layers", "diff_ids": digests}
    architecture = {"x86_64": "amd64", "aarch64": "arm64"}[os.uname().machine]
    config = {"architecture": architecture, "os": "linux", "rootfs": rootfs}
    manifest = {"Config": "config.json", "Layers": [f"{it}.tar" for it in range(count)]}
    with tarfile.open(scratch / "image.tar", "w") as archive:
        add(archive, "manifest.json", json.dumps([manifest]).encode())
        add(archive, "config.json", json.dumps(config).encode())
        for number, data in enumerate(tars):
            add(archive, f"{number}.tar", data)
    name = "localhost/layers"
    with timed("import_image"):
        broker.import_image(scratch / "image.tar", name=name)
    Sandbox.create(image=name, overrides={"pull": "never"}).destroy()
    with timed("create"):
        sandbox = Sandbox.create(image=name, overrides={"pull": "never"})
    sandbox.write_file("new", "contents")
    with timed("commit"):
        sandbox.commit("localhost/committed")
    with timed("rollback_to_start"):
        sandbox.rollback_to_start()
    sandbox.destroy()
    with timed("export_image"):
        broker.export_image(name, scratch / "exported")
    with timed("delete_image and prune_images"):
        for image in broker.images():
            broker.delete_image(image.names[0])
        broker.prune_images()


def snapshots(count: int, _: Path) -> None:
    broker = Broker()
    with Sandbox.create() as sandbox:
        taken = [sandbox.snapshot(label=f"label-{number}") for number in range(count)]
        with timed("ten more"):
            taken += [sandbox.snapshot(label=f"more-{number}") for number in range(10)]
        with timed("ten rollbacks"):
            for snapshot in taken[:10]:
                sandbox.rollback(snapshot)
        with timed("snapshots"):
            broker.snapshots()
        with timed("gc"):
            broker.gc()
        with timed("ten deletes"):
            for snapshot in taken[:10]:
                broker.delete_snapshot(snapshot)


def sandboxes(count: int, _: Path) -> None:
    broker = Broker()
    for number in range(count):
        Sandbox.create(name=f"name-{number}").stop()
    with timed("ten more, with names"):
        more = [Sandbox.create(name=f"more-{number}") for number in range(10)]
    with timed("get, by name"):
        broker.get("name-0")
    with timed("list"):
        broker.list()
    with timed("ten destroys"):
        for sandbox in more:
            sandbox.destroy()
    with timed("gc of all"):
        assert len(broker.gc(older_than=0).removed) == count + 10


def rounds(count: int, scratch: Path) -> None:
    (repo := scratch / "repo").mkdir()
    with Sandbox.create(repo=repo) as sandbox:

        def apply(numbers: range) -> None:
            for number in numbers:
                sandbox.write_file("file", str(number))
                sandbox.diff().apply()

        apply(range(count))
        with timed("ten more applies"):
            apply(range(count, count + 10))
        with timed("sync"):
            sandbox.sync()
        with timed("undo"):
            Broker().undo(repo)


def requests(count: int, _: Path) -> None:
    with Sandbox.create() as sandbox:
        sandbox.exec(["true"])
    log = Path(os.environ["SANDBOXER_STATE_DIR"], "sandboxes", sandbox.id, "audit.jsonl")
    log.write_bytes(log.read_bytes() * (count // 3))
    with timed("audit, by the command"):
        command = [sys.executable, "-m", "sandboxer", "audit", sandbox.id]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    with timed("audit of the last ten"):
        Broker().audit(sandbox.id, tail=10)
    with timed("iter_audit"):
        assert sum(1 for _ in Broker().iter_audit(sandbox.id)) == count


PARTS: dict[Callable[[int, Path], None], int] = {files: 2_000, lines: 50_000, layers: 12}
PARTS |= {snapshots: 100, sandboxes: 100, rounds: 50, requests: 30_000}

if __name__ == "__main__":
    # `gc` must find no engine or cluster of this host's.
    for engine in ("DOCKER_HOST", "CONTAINER_HOST", "MULTIPASS_SERVER_ADDRESS"):
        os.environ[engine] = "unix:///nonexistent/sandboxer-bench.sock"
    os.environ["KUBECONFIG"] = os.devnull
    for part, usual in PARTS.items():
        if sys.argv[1:] and part.__name__ not in sys.argv:
            continue
        times.clear()
        with tempfile.TemporaryDirectory() as scratch:
            for size in (usual, 10 * usual):
                (folder := Path(scratch, str(size))).mkdir()
                os.environ["SANDBOXER_STATE_DIR"] = str(folder / "state")
                part(size, folder)
        print(f"\n{part.__name__ + ', ms':34} {usual:9,} {10 * usual:9,}   ratio")
        for verb, (small, large) in times.items():
            print(f"{verb:34} {small:9.1f} {large:9.1f} {large / small:7.1f}")
