"""Stores an image and a snapshot of it. As root: `store_format.py tests/formats/N`."""

import subprocess
import sys
import tempfile
from pathlib import Path

from layouts import Layout, entry, layer

import sandboxer

with tempfile.TemporaryDirectory() as scratch:
    state, layout = Path(scratch, "state"), Layout(Path(scratch, "layout"))
    layers = [layer(entry("d/first"), entry("d/gone")), layer(entry("d/.wh.gone"))]
    broker = sandboxer.Broker(state)
    broker.import_image(layout.tag(layout.image(layers)), name="localhost/stored:1")
    with sandboxer.Sandbox.create(image="localhost/stored:1", state_dir=state) as sandbox:
        sandbox.remove("/d/first")
        sandbox.write_file("/d/second", "")
        sandbox.snapshot("stored")
    file = Path(sys.argv[1], "images.tar.gz")
    options = ["--xattrs", "--numeric-owner", "-C", scratch]
    subprocess.run(["tar", "-czf", file, *options, "state/images", "state/snapshots"], check=True)
