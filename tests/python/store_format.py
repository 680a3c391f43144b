"""Stores what this release writes, for test_formats.py: `store_format.py tests/formats/N`."""

import os
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

from service import Service

import sandboxer

IDENTITY = {"actor": "agt", "project": "formats", "session_id": "session", "run_id": "run"}
PROFILE = """\
backend = "namespace"
ttl = "10m"

[env]
GREETING = "hello"

[exec]
timeout = "30s"

[network]
mode = "none"
"""
IN_HOME = "cd; truncate -s 1M sparse; ln sparse twin; touch shut; chmod 0 shut"
# Between them they have the keys that PROFILE lacks. Some exclude each other.
PROFILES = {
    "image": """\
image = "localhost/stored:1"
pull = "never"
ids = "emulated"
user = "app:staff"
command = "image"
workspace = { dir = "/app", include = [".env"], exclude = ["build/"] }
exec = { when_busy = "wait", max_concurrent = 2 }

[network]
mode = "allowlist"
setup_mode = "internet"
allow = ["allowed.test:443"]
host_ports = [5432]
proxy = "http://proxy.test:3128"
ca_files = ["/stored/root.pem"]
""",
    "build": """\
[build]
context = "/stored/task"
dockerfile = "Other.dockerfile"
target = "test"
args = { VERSION = "3.10" }
network = "none"
""",
    "group": """\
[group]
allow_host_paths = true
build_network = "none"
""",
    "tools": """\
toolchains = ["python", "rust"]

[[mounts]]
source = "/stored/data"
target = "/data"
mode = "layered"
""",
}


def make_repo(repo):
    (repo / "kept").write_text("first\n")
    (repo / "link").symlink_to("kept")
    (repo / "tool").write_text("#!/bin/sh\necho ran\n")
    (repo / "tool").chmod(0o755)


def as_stored(entry):
    entry.uname = entry.gname = ""
    return None if entry.name == "state/guests" else entry


def store(out, scratch):
    os.environ["SANDBOXER_STATE_DIR"] = str(scratch / "state")
    os.environ["XDG_CONFIG_HOME"] = str(scratch)
    (scratch / "sandboxer/profiles").mkdir(parents=True)
    for path in (out / "profile.toml", scratch / "sandboxer/profiles/kept.toml"):
        path.write_text(PROFILE)

    service = Service(scratch, "--allow-profile", "kept")
    make_repo(service.root)
    tenant = service.create(profile="kept", inputs={"repo": str(service.root)}, identity=IDENTITY)
    service.stop()
    (out / "token").write_text(tenant.token)

    broker = sandboxer.Broker()
    sandbox = sandboxer.Sandbox.attach(tenant.id, identity=sandboxer.Identity(**IDENTITY))
    sandbox.exec(["sh", "-c", IN_HOME]).check()
    sandbox.snapshot("first")
    sandbox.exec(["sh", "-c", "echo second >kept"]).check()
    sandbox.grant("ada")
    sandbox.set_ttl(1)
    sandboxer.Sandbox.create().destroy()
    while broker.list()[0].state != "expired":
        time.sleep(0.1)

    sandbox.diff().apply()
    broker.export_snapshot("first", out / "first.snapshot", with_secrets=True)
    with tarfile.open(out / "state.tar.gz", "w:gz") as archive:
        archive.add(scratch / "state", "state", filter=as_stored)


def store_synced(scratch):
    """A sandbox of the service's, with a sync, a snapshot of each kind, a pull and an undo."""
    service = Service(scratch)
    repo = service.root
    (repo / "kept").write_text("first\n")
    tenant = service.create(inputs={"repo": str(repo)}, identity=IDENTITY)
    tenant.ok("/rollback", snapshot=tenant.ok("/snapshots")["snapshot_id"])
    service.stop()

    sandbox = sandboxer.Sandbox.attach(tenant.id, identity=sandboxer.Identity(**IDENTITY))
    (repo / "kept").write_text("synced\n")
    sandbox.sync()
    sandbox.snapshot("synced")
    sandbox.write_file("work", "pulled\n")
    sandbox.download("work", repo / "kept")
    sandboxer.Broker().undo(repo)
    sandbox.download("work", repo / "work")
    sandbox.stop()
    # As three requests on a full disk leave it.
    with open(scratch / "state/sandboxes" / sandbox.id / "audit.missed", "wb") as missed:
        missed.truncate(3)


def store_bound(scratch):
    """A sandbox that has stopped, on a bound repo with a credential."""
    repo = scratch / "root"
    subprocess.run(["git", "init", "--quiet", "--template=", repo], check=True)
    (repo / ".env").write_text("PASSWORD=hidden\n")
    bind = {"workspace": {"mode": "bind"}}
    sandboxer.Sandbox.create(repo=repo, overrides=bind, detach=True).stop()


def store_with_repo(file, make):
    with tempfile.TemporaryDirectory() as temporary, tarfile.open(file, "w:gz") as archive:
        scratch = Path(temporary)
        os.environ["SANDBOXER_STATE_DIR"] = str(scratch / "state")
        make(scratch)
        (scratch / "stored-at").write_text(temporary)
        for name in "state", "root", "stored-at":
            archive.add(scratch / name, name, filter=as_stored)


if __name__ == "__main__":
    folder = Path(sys.argv[1]).absolute()
    folder.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as temporary:
        store(folder, Path(temporary))
    store_with_repo(folder / "synced.tar.gz", store_synced)
    store_with_repo(folder / "bound.tar.gz", store_bound)
    (folder / "profiles").mkdir()
    for name, text in PROFILES.items():
        (folder / f"profiles/{name}.toml").write_text(text)
