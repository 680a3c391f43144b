"""Stores a group that has stopped, its build's steps, and a cache mount.

As root: `store_format.py FOLDER`.
"""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import sandboxer

COMPOSE = """
services:
  a: &service {build: {network: none}, volumes: [shared:/shared]}
  b: *service
volumes: {shared: }
"""
FILLS_A_CACHE = """
FROM scratch
COPY busybox /
RUN --mount=type=cache,id=stored,target=/cache ["/busybox", "sh", "-c", "echo kept >/cache/work"]
"""

if socket.gethostname() != "sample":
    again = ["sh", "-c", 'hostname sample && exec "$@"', "sh", sys.executable, *sys.argv]
    os.execvp("unshare", ["unshare", "--uts", *again])

with tempfile.TemporaryDirectory() as scratch:
    context = Path(scratch, "context")
    context.mkdir()
    (context / "Dockerfile").write_text("FROM scratch\nCOPY compose.yaml /\n")
    (context / "compose.yaml").write_text(COMPOSE)
    group = sandboxer.Group.up(context, name="stored", state_dir=Path(scratch, "state"))
    group["a"].write_file("/shared/work", "kept")
    for sandbox in group.values():
        sandbox.stop()
    options = ["--xattrs", "--numeric-owner", "--exclude=*.sock", "--exclude=guests", "-C", scratch]
    file = Path(sys.argv[1], "group.tar.gz")
    subprocess.run(["tar", "-czf", file, *options, "context", "state"], check=True)

with tempfile.TemporaryDirectory() as scratch:
    context = Path(scratch, "context")
    context.mkdir()
    (context / "Dockerfile").write_text(FILLS_A_CACHE)
    shutil.copy("/bin/busybox", context)
    sandboxer.Broker(Path(scratch, "state")).build_image(context, network="none")
    tar = ["tar", "-czf", Path(sys.argv[1], "cache.tar.gz"), "--xattrs", "--numeric-owner"]
    subprocess.run([*tar, "-C", scratch, "state/images/caches"], check=True)
