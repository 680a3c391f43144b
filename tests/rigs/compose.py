"""Each program that brings up a compose file, on its engine, behind a real SSH server."""

import json
import os
import shutil
import sys
from pathlib import Path

from . import images, ssh
from .containers import Docker, Podman
from .enclosure import UID
from .system import cached, conda, run, say, script

PLUGINS = ("/usr/libexec/docker/cli-plugins", "/usr/lib/docker/cli-plugins")

# Each engine is set up to hand this to every container. Nothing listens there.
PROXY = "http://user:hunter2@127.0.0.1:9"


def plugin():
    """The program behind `docker compose`, if one can be had."""
    installed = [Path(folder, "docker-compose") for folder in PLUGINS]
    if found := next((path for path in installed if path.exists()), None):
        return found
    return shutil.which("micromamba") and conda("compose", "docker-compose") / "bin/docker-compose"


class OverSsh:
    command = ""
    variables = ()
    login = ssh.USER

    def start(self, scratch):
        super().start(scratch)
        self.furnish(scratch)
        table = ssh.serve(scratch, self.network, self.variables, self.login)
        os.environ["SANDBOXER_TEST_ENGINE"] = engine = self.backend
        ours = "--filter label=com.docker.compose.project=$0"
        os.environ["SANDBOXER_TEST_KILL"] = f"{engine} kill $({engine} ps --quiet {ours})"
        top = f'backend = "compose-ssh"\nimage = "{images.DEBIAN}"\n'
        return f'{top}[compose-ssh]\ncommand = "{self.command}"\n{table}', self.network

    def furnish(self, scratch):
        """Puts the program where a login finds it."""


class Standalone(OverSsh, Docker):
    """Compose 1, and an ordinary login that may use the daemon."""

    packages = (*Docker.packages, *ssh.PACKAGES, "docker-compose")
    command = "docker-compose"
    variables = ("DOCKER_HOST", "DOCKER_CONFIG")

    def furnish(self, scratch):
        os.chown(scratch / "docker.sock", 0, UID)
        proxies = {"proxies": {"default": {"ftpProxy": PROXY}}}
        (scratch / "config.json").write_text(json.dumps(proxies))


class Plugin(Standalone):
    command = "docker compose"
    variables = ("DOCKER_HOST", "DOCKER_CONFIG", "DOCKER_BUILDKIT")

    def prepare(self):
        super().prepare()
        self.plugin()
        ssh.newer_client()

    def plugin(self):
        if found := plugin():
            return found
        say("SKIPPED: `docker compose`, which is not installed; using `docker-compose`")
        self.command = Standalone.command
        return None

    def furnish(self, scratch):
        super().furnish(scratch)
        (scratch / "bin/ssh").symlink_to(ssh.newer_client())
        # Debian's Docker comes without buildx.
        os.environ["DOCKER_BUILDKIT"] = "0"
        if program := self.plugin():
            (scratch / "cli-plugins").mkdir()
            shutil.copy(program, scratch / "cli-plugins")


def podman_compose():
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "podman-compose==1.6.*", "--target"]
    return cached("podman-compose", lambda path: run(*pip, path))


class PodmanCompose(OverSsh, Podman):
    packages = (*Podman.packages, *ssh.PACKAGES, "aardvark-dns", "python3-pip")
    command = "podman-compose"
    variables = (
        "CONTAINERS_CONF",
        "CONTAINERS_STORAGE_CONF",
        "CONTAINERS_REGISTRIES_CONF",
        "ftp_proxy",
    )
    login = "root"

    def prepare(self):
        super().prepare()
        podman_compose()

    def furnish(self, scratch):
        os.environ["ftp_proxy"] = PROXY  # noqa: SIM112
        config = Path(os.environ["CONTAINERS_CONF"])
        lending = f'[containers]\nenv = ["all_proxy={PROXY}"]'
        config.write_text(config.read_text().replace("[containers]", lending))
        # It asks Podman for its version even to resolve a file, for which it gets no variables.
        ours = " ".join(f"{name}={os.environ[name]}" for name in self.variables)
        line = f'{ours} PYTHONPATH={podman_compose()} exec {sys.executable} -m podman_compose "$@"'
        script(scratch / "bin/podman-compose", line)
