"""For the harnesses: a registry with the image that their tasks build on."""

import os
import shutil
import tempfile
from pathlib import Path

from . import images, registry, system
from .containers import Docker
from .enclosure import Rig, make_network, user_for

IMAGE = f"{registry.REGISTRY}/task-base"


def task_image():
    """Debian, whose apt has a few packages in a folder."""

    def build(path):
        with tempfile.TemporaryDirectory() as scratch:
            root, layer = Path(scratch, "root"), Path(scratch, "layer.tar")
            shutil.copytree(
                images.packages("task-packages", "jq", "tcc", "libc6-dev"), root / "debs"
            )
            (root / "etc/apt").mkdir(parents=True)
            (root / "etc/apt/sources.list").write_text("deb [trusted=yes] file:/debs ./\n")
            system.run("tar", "--numeric-owner", "-cf", layer, "-C", root, "debs", "etc")
            config = {"Env": ["PATH=/usr/local/bin:/usr/sbin:/usr/bin"], "Cmd": ["bash"]}
            images.as_layered_image([images.debian_tar(), layer], IMAGE, path, **config)

    return system.cached("task-base.tar", build)


def newer_docker():
    """Docker and Compose of Debian 13, unpacked. Inspect refuses those of Debian 12."""
    return system.unpacked("newer-docker", "trixie", "docker.io", "containerd", "docker-compose")


class Registry(Rig):
    packages = (
        *images.PACKAGES,
        "iproute2",
        "docker-registry",
        "skopeo",
        "curl",
        "dpkg-dev",
        "uidmap",
    )

    def prepare(self):
        task_image()

    def start(self, scratch):
        self.prepare()
        network = make_network()
        registry.start(scratch, network)
        push = ["skopeo", "copy", "--dest-tls-verify=false", f"docker-archive:{task_image()}"]
        system.run(*network, *push, f"docker://{IMAGE}")
        os.environ["SANDBOXER_TEST_TASK_IMAGE"] = IMAGE
        # No harness is to call home, or to write there.
        os.environ |= {"HARBOR_TELEMETRY": "0", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
        os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "MSWEA_CONFIGURED": "true"}
        os.environ |= {"HF_HUB_OFFLINE": "1", "HOME": str(scratch)}
        # Otherwise Ray looks for its own address by the route to a public one.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        return "", [*network, *user_for(self.name, scratch)]


class WithDocker(Registry, Docker):
    """The same with Docker and `docker compose`, for the harnesses' own back ends."""

    packages = (*Registry.packages, *Docker.packages)

    def prepare(self):
        Registry.prepare(self)
        self.engine = newer_docker()

    def start(self, scratch):
        profile, network = Registry.start(self, scratch)
        (scratch / "cli-plugins").mkdir()
        os.environ["PATH"] = f"{self.engine}/usr/sbin:{self.engine}/usr/bin:{os.environ['PATH']}"
        Docker.start_engine(self, scratch, network)
        plugin = self.engine / "usr/libexec/docker/cli-plugins/docker-compose"
        shutil.copy(plugin, scratch / "cli-plugins")
        # Debian's Docker comes without buildx.
        os.environ |= {"DOCKER_BUILDKIT": "0", "SANDBOXER_TEST_HAS_DOCKER": "1"}
        return profile, network
