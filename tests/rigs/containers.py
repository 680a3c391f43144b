"""Podman and Docker, each with its own storage and its own network namespace.

That namespace has no way out. It holds a registry, and a web server that stands for the internet.
"""

import os
import shutil
import sys

from . import images, registry
from .enclosure import Rig, add_user, hide, make_network
from .registry import REGISTRY
from .system import run, script, start, unpacked, wait_until

# An address that is reserved for documentation.
SERVER = "192.0.2.1"

# Docker's own packages have one, and apt would remove them for Debian's.
RUNC = () if shutil.which("runc") else ("runc",)

# The host sees no process of a container under gVisor.
GVISOR_PROCESSES = """
    for id in $(docker ps --quiet); do
        docker exec $id sh -c 'cat /proc/[0-9]*/cmdline' 2>/dev/null
    done
"""


class Containers(Rig):
    packages = (*images.PACKAGES, "iproute2", "iptables", *RUNC, "docker-registry", "curl")
    backend = ""

    def prepare(self):
        images.debian_image()
        images.task_image()
        images.one_program_tar()

    def start(self, scratch):
        (scratch / "bin").mkdir()
        os.environ["PATH"] = f"{scratch}/bin:{os.environ['PATH']}"
        self.network = network = self.make_network(scratch)
        (scratch / "storage").mkdir()
        wrapper = self.start_engine(scratch, network)
        if not wrapper:
            os.environ["SANDBOXER_TEST_LIMITS"] = "1"
        images.load([*wrapper, self.backend])
        os.environ["SANDBOXER_TEST_REGISTRY"] = REGISTRY
        os.environ["SANDBOXER_TEST_SERVER"] = f"{SERVER}:80"
        return f'backend = "{self.backend}"\nimage = "{images.DEBIAN}"\n', wrapper

    def make_network(self, scratch):
        network = make_network()
        run(*network, "ip", "address", "add", f"{SERVER}/32", "dev", "lo")

        log = scratch / "server.log"
        web = ["-m", "http.server", "--bind", SERVER, "--directory", scratch / "bin", "80"]
        start(log, *network, sys.executable, *web)
        wait_until([*network, "curl", "--fail", "--noproxy", "*", SERVER], log)

        registry.start(scratch, network)
        return network

    def start_engine(self, scratch, network):
        raise NotImplementedError


class Docker(Containers):
    # Debian's would displace Docker's own package.
    packages = (*Containers.packages, *([] if shutil.which("dockerd") else ["docker.io"]))
    backend = "docker"
    options = ()

    def start_engine(self, scratch, network):
        os.environ["DOCKER_HOST"] = f"unix://{scratch}/docker.sock"
        os.makedirs("/etc/docker", exist_ok=True)
        hide("/etc/docker", scratch)
        log = scratch / "dockerd.log"
        folders = [f"--data-root={scratch}/storage", "--exec-root=/run/docker"]
        options = ["--exec-opt=native.cgroupdriver=cgroupfs", f"--host={os.environ['DOCKER_HOST']}"]
        start(log, *network, "dockerd", *folders, *options, *self.options)
        wait_until(["docker", "version"], log)
        return []


class Gvisor(Docker):
    """Docker, with gVisor for its runtime."""

    def prepare(self):
        super().prepare()
        self.runsc()

    def runsc(self):
        return unpacked("gvisor", "trixie", "runsc") / "usr/bin/runsc"

    def start(self, scratch):
        # On a recent kernel, this release takes every network namespace for the host's, and will
        # not run its own stack there.
        flags = "--network=none --overlay2=none --file-access=shared"
        runtime = script(scratch / "runsc", f'exec {self.runsc()} {flags} "$@"')
        os.environ["SANDBOXER_TEST_PROCESSES"] = script(scratch / "processes", GVISOR_PROCESSES)
        self.options = (f"--add-runtime=runsc={runtime}", "--default-runtime=runsc")
        started = super().start(scratch)
        # Its cgroups are outside what the guest can see.
        del os.environ["SANDBOXER_TEST_LIMITS"]
        return started


class Podman(Containers):
    packages = (*Containers.packages, "podman", "netavark")
    backend = "podman"

    def configure(self, scratch, storage):
        del os.environ["CONTAINER_HOST"]
        # crun refuses hybrid cgroups, and Podman's usual limits may be above this machine's.
        files = {
            "CONTAINERS_CONF": f"""
                [containers]
                default_ulimits = ["nofile=1024:1024", "nproc=1024:1024"]
                [engine]
                runtime = "runc"
                cgroup_manager = "cgroupfs"
                events_logger = "file"
                [network]
                network_backend = "netavark"
                network_config_dir = "{storage}/networks"
            """,
            "CONTAINERS_STORAGE_CONF": f"""
                [storage]
                driver = "overlay"
                graphroot = "{storage}/storage"
                rootless_storage_path = "{storage}/storage"
                runroot = "{storage}/run"
            """,
            "CONTAINERS_REGISTRIES_CONF": f'[[registry]]\nlocation = "{REGISTRY}"\ninsecure = true',
        }
        for name, text in files.items():
            (scratch / name).write_text(text)
            os.environ[name] = str(scratch / name)

    def start_engine(self, scratch, network):
        self.configure(scratch, scratch / "storage")
        for folder in ("/var/lib/containers", "/dev/shm"):
            os.makedirs(folder, exist_ok=True)
            hide(folder, scratch)
        script(scratch / "bin/podman", f'exec {" ".join(network)} {shutil.which("podman")} "$@"')
        return []


class RootlessPodman(Podman):
    """The command runs as an ordinary user, in the rig's network."""

    packages = (*Podman.packages, "uidmap", "slirp4netns")

    def start_engine(self, scratch, network):
        self.configure(scratch, scratch / "runtime")
        # A user-mode network needs /dev/net/tun, which many build machines keep to root.
        run("mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", "/dev/net")
        run("mknod", "--mode=666", "/dev/net/tun", "c", "10", "200")
        run("mount", "-t", "tmpfs", "-o", "mode=1777", "tmpfs", "/dev/shm")
        return [*network, *add_user(scratch)]


class Both(Podman, Docker):
    """For the benchmark that takes them in turn."""

    packages = (*Podman.packages, *Docker.packages)

    def start_engine(self, scratch, network):
        Docker.start_engine(self, scratch, network)
        images.load(["docker"])
        return Podman.start_engine(self, scratch, network)


class BothWithRegistry(Both):
    """For the benchmark of images. The command runs in the rig's network."""

    packages = (*Both.packages, "skopeo")

    def prepare(self):
        super().prepare()
        images.debian_layout()

    def start(self, scratch):
        profile, _ = super().start(scratch)
        registry.push_debian(self.network)
        # Podman is then timed without the script that enters the network.
        (scratch / "bin/podman").unlink()
        os.environ["SANDBOXER_TEST_IMAGE_ARCHIVE"] = str(images.debian_image())
        os.environ["SANDBOXER_TEST_ROOT_TAR"] = str(images.debian_tar())
        return profile, self.network
