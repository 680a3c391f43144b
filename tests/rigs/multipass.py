"""Multipass cannot be installed without snapd. This rig has a stand-in for its command."""

import os
import shutil
import sys
from pathlib import Path

from . import images
from .containers import Docker
from .system import cached, run, script

MACHINE = "localhost/sandboxer-test/machine"


def machine_image():
    """The Debian image, with an SSH server."""

    def build(path):
        tools = f"--include={images.TOOLS},openssh-server"
        layer = path.with_suffix(".layer.tar")
        run("mmdebstrap", *images.SLIM, tools, "bookworm", layer)
        images.as_image(layer, MACHINE, path)
        layer.unlink()

    return cached("machine-image.tar", build)


class StandIn(Docker):
    packages = (*Docker.packages, "openssh-client")

    def prepare(self):
        super().prepare()
        machine_image()

    def start(self, scratch):
        super().start(scratch)
        run("docker", "load", "--input", machine_image())
        program = shutil.copy(Path(__file__).with_name("multipass_stand_in.py"), scratch)
        script(scratch / "bin/multipass", f'exec {sys.executable} -IS {program} "$@"')
        os.environ["SANDBOXER_TEST_KILL"] = "docker kill $0"
        return f'backend = "multipass"\nimage = "{MACHINE}"\nnetwork.mode = "open"\n', self.network
