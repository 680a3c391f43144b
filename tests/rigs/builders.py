"""For builds and groups: a registry with images to build on, and the peers to compare with."""

import json
import os
import shutil
import tempfile
from pathlib import Path

from . import images, registry, system
from .compose import plugin
from .containers import Docker, Podman
from .enclosure import Rig, add_user, make_network, share, user_for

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


class Registry(Rig):
    """The command runs as root. It is told how to become the ordinary user."""

    packages = (*images.PACKAGES, "iproute2", "docker-registry", "skopeo", "curl", "uidmap")

    def prepare(self):
        base_image()

    def start(self, scratch):
        self.prepare()
        network = make_network()
        registry.start(scratch, network)
        push = ["skopeo", "copy", "--dest-tls-verify=false", f"docker-archive:{base_image()}"]
        system.run(*network, *push, f"docker://{BASE}")
        os.environ["SANDBOXER_TEST_BASE"] = BASE
        os.environ["SANDBOXER_TEST_AS_USER"] = json.dumps(
            user_for(self.name, scratch) or add_user(scratch)
        )
        return "", network


class WithPeers(Registry, Podman, Docker):
    """The same with Buildah, both engines, `docker compose`, and Debian with some packages."""

    packages = (*Registry.packages, *Podman.packages, *Docker.packages, "xz-utils", "dpkg-dev")

    def prepare(self):
        Registry.prepare(self)
        images.debian_layout()
        images.server_packages()
        self.buildah = system.conda("buildah", "buildah") / "bin/buildah"
        self.plugin = plugin()

    def start(self, scratch):
        profile, network = Registry.start(self, scratch)
        registry.push_debian(network)
        os.environ["SANDBOXER_TEST_DEBIAN"] = registry.DEBIAN
        os.environ["SANDBOXER_TEST_PACKAGES"] = str(share(images.server_packages(), scratch))
        for name in ("bin", "storage", "cli-plugins"):
            (scratch / name).mkdir()
        Docker.start_engine(self, scratch, network)
        Podman.start_engine(self, scratch, network)
        shutil.copy(self.plugin, scratch / "cli-plugins")
        # Debian's Docker comes without buildx.
        os.environ["DOCKER_BUILDKIT"] = "0"
        storage = f"--root={scratch}/buildah --runroot={scratch}/buildah-run"
        wrapper = f'BUILDAH_ISOLATION=chroot exec {self.buildah} {storage} "$@"'
        system.script(scratch / "bin/buildah", wrapper)
        os.environ["PATH"] = f"{scratch}/bin:{os.environ['PATH']}"
        return profile, network
