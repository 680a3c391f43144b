"""Stores what this release writes, for test_formats.py: `store_format.py tests/formats/N`."""

import os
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


if __name__ == "__main__":
    folder = Path(sys.argv[1]).absolute()
    folder.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as temporary:
        store(folder, Path(temporary))
