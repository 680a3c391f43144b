"""Stores an image and a snapshot of it, with a range of ids and with emulated ones.

It also stores the export of such a snapshot, and a `registries.toml`.
As root: `store_format.py tests/formats/N`.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from layouts import Layout, entry, layer

import sandboxer

IMAGE = "localhost/stored:1"
# The second mirror is the rig's registry.
REGISTRIES = """\
["origin.test"]
mirrors = ["127.0.0.1:1", "http://127.0.0.1:5000/stored"]

["plain.test:5000"]
plain_http = true
"""


def change_files(sandbox):
    sandbox.remove("/d/first")
    sandbox.write_file("/d/second", "")


def change_owners(sandbox):
    sandbox.upload("/bin/busybox", "/busybox")
    script = "cd /d; ln -s first link; chown 5:6 first; chown -h 7:8 link; rm /busybox"
    sandbox.exec(["/busybox", "sh", "-ec", script]).check()


def store(name, ids, change, export=None):
    with tempfile.TemporaryDirectory() as scratch:
        state, layout = Path(scratch, "state"), Layout(Path(scratch, "layout"))
        layers = [layer(entry("d/first"), entry("d/gone")), layer(entry("d/.wh.gone"))]
        sandboxer.Broker(state).import_image(layout.tag(layout.image(layers)), name=IMAGE)
        with sandboxer.Sandbox.create(image=IMAGE, overrides={"ids": ids}, state_dir=state) as it:
            change(it)
            it.snapshot("stored")
        if export:
            sandboxer.Broker(state).export_snapshot("stored", Path(sys.argv[1], export))
        # Only this format has times of access, which hold the emulated owners of links.
        tar = ["tar", "--format=posix", "--xattrs", "--numeric-owner", "-C", scratch, "-czf"]
        subprocess.run(
            [*tar, Path(sys.argv[1], name), "state/images", "state/snapshots"], check=True
        )


store("images.tar.gz", "range", change_files, export="image.snapshot")
store("emulated.tar.gz", "emulated", change_owners)
Path(sys.argv[1], "registries.toml").write_text(REGISTRIES)
