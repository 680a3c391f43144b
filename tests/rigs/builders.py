"""Buildah, as the oracle for Dockerfiles, and a registry with a small image to build on."""

import json
import os
import tempfile
from pathlib import Path

from . import images, registry, system
from .enclosure import Rig, add_user, make_network

BASE = f"{registry.REGISTRY}/base"
MOUNT_POINTS = ("run", "dev", "proc", "sys")


def base_image():
    """Busybox, with accounts, and with `/bin` as a link, as in today's distributions."""

    def build(path):
        with tempfile.TemporaryDirectory() as scratch:
            root, layer = Path(scratch, "root"), Path(scratch, "layer.tar")
            for folder in ("usr/bin", "etc", "root", "tmp", "home/app", "var/lib", *MOUNT_POINTS):
                (root / folder).mkdir(parents=True)
            (root / "bin").symlink_to("usr/bin")
            (root / "tmp").chmod(0o1777)
            os.chown(root / "home/app", 1000, 1001)
            system.run("cp", "/bin/busybox", root / "usr/bin")
            for name in set(system.run("/bin/busybox", "--list").split()) - {"busybox"}:
                (root / "usr/bin" / name).symlink_to("busybox")
            users = "root:x:0:0::/root:/bin/sh\napp:x:1000:1001::/home/app:/bin/sh\n"
            (root / "etc/passwd").write_text(users)
            (root / "etc/group").write_text("root:x:0:\napp:x:1001:\nstaff:x:50:app\n")
            system.run("tar", "--numeric-owner", "-cf", layer, "-C", root, ".")
            images.as_image(layer, BASE, path, Env=["PATH=/usr/bin", "BASE=yes"], Cmd=["sh"])

    return system.cached("base-image.tar", build)


class Buildah(Rig):
    """The command runs as root. It is told how to become the ordinary user."""

    packages = (
        *images.PACKAGES,
        *("iproute2", "docker-registry", "skopeo", "curl", "uidmap", "netavark", "xz-utils"),
    )

    def prepare(self):
        base_image()
        self.programs = system.conda("buildah", "buildah") / "bin"

    def start(self, scratch):
        self.prepare()
        network = make_network()
        registry.start(scratch, network)
        push = ["skopeo", "copy", "--dest-tls-verify=false", f"docker-archive:{base_image()}"]
        system.run(*network, *push, f"docker://{BASE}")

        # Buildah's usual limits may be above the host's.
        limits = '["nofile=1024:1024", "nproc=4096:4096"]'
        files = {
            "CONTAINERS_CONF": f"[containers]\ndefault_ulimits = {limits}",
            "CONTAINERS_REGISTRIES_CONF": (
                f'[[registry]]\nlocation = "{registry.REGISTRY}"\ninsecure = true'
            ),
        }
        for name, text in files.items():
            (scratch / name).write_text(text)
            os.environ[name] = str(scratch / name)
        os.environ["BUILDAH_ISOLATION"] = "chroot"
        storage = f"--root={scratch}/storage --runroot={scratch}/run --storage-driver=overlay"
        (scratch / "bin").mkdir()
        # The program looks for its libraries where it was first installed.
        buildah = f"env LD_LIBRARY_PATH={self.programs}/../lib {self.programs}/buildah"
        system.script(scratch / "bin/buildah", f'exec {buildah} {storage} "$@"')
        os.environ["PATH"] = f"{scratch}/bin:{os.environ['PATH']}"
        os.environ["SANDBOXER_TEST_BASE"] = BASE
        os.environ["SANDBOXER_TEST_AS_USER"] = json.dumps(add_user(scratch))
        return "", network
