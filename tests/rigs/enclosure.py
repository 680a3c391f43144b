"""The namespaces around a rig.

A rig runs as PID 1 of its own mount, pid and cgroup namespaces. When it exits, the kernel ends
every process and drops every mount that it made, and nothing else.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from . import cgroups, system

SCRATCH = "SANDBOXER_RIG_SCRATCH"

# An ordinary user who exists only in a rig's mount namespace.
USER, UID = "rig", 61000


class Rig:
    """What differs between backends."""

    packages = ()

    def __init__(self, name):
        self.name = name

    def prepare(self):
        """Fills the cache."""

    def start(self, scratch):
        """Starts the engine, and gives the profile's text and what to run the command under."""
        raise NotImplementedError


def run(rig, command):
    if os.geteuid() != 0:
        os.execvp("sudo", ["sudo", "-E", "env", f"PATH={os.environ['PATH']}", *sys.argv])
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    if os.getpid() == 1 and SCRATCH in os.environ:
        return inside(rig, Path(os.environ.pop(SCRATCH)), command)

    system.install(rig.packages)
    rig.prepare()
    with tempfile.TemporaryDirectory(prefix="rig-") as scratch, cgroups.made() as folders:

        def join():
            for folder in folders:
                (folder / "cgroup.procs").write_text("0")

        os.chmod(scratch, 0o755)
        namespaces = ["--mount", "--cgroup", "--pid", "--fork", "--mount-proc", "--kill-child"]
        env = {**os.environ, SCRATCH: scratch}
        child = subprocess.Popen(["unshare", *namespaces, *sys.argv], env=env, preexec_fn=join)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: child.kill())
        return child.wait()


def inside(rig, scratch, command):
    cgroups.remount()
    system.run("mount", "--make-rshared", "/")
    hide("/run", scratch)
    # No test may find an engine that is not the rig's.
    for name in ("DOCKER_HOST", "CONTAINER_HOST"):
        os.environ[name] = f"unix://{scratch}/none.sock"
    for name in ("DOCKER_CONTEXT", "CONTAINER_CONNECTION", "SANDBOXER_HOST", "SSH_AUTH_SOCK"):
        os.environ.pop(name, None)
    os.environ["KUBECONFIG"] = os.devnull
    (scratch / "config.json").write_text("{}")
    os.environ["DOCKER_CONFIG"] = str(scratch)

    profile, wrapper = rig.start(scratch)
    (scratch / "profile.toml").write_text(profile)
    os.environ["SANDBOXER_TEST_PROFILE"] = str(scratch / "profile.toml")
    argv = [*wrapper, *command]
    default = [signal.SIGPIPE, signal.SIGXFSZ]
    main = os.posix_spawnp(argv[0], argv, os.environ, setsigdef=default)
    while True:
        pid, status = os.wait()
        if pid == main:
            code = os.waitstatus_to_exitcode(status)
            return code if code >= 0 else 128 - code


def hide(path, scratch):
    """Puts an empty folder in place of `path`, but keeps name resolution working."""
    resolver = Path("/etc/resolv.conf").resolve()
    text = resolver.read_text() if resolver.is_relative_to(path) and resolver.exists() else None
    empty = Path(tempfile.mkdtemp(dir=scratch))
    empty.chmod(0o755)
    system.run("mount", "--bind", empty, path)
    if text is not None:
        resolver.parent.mkdir(parents=True, exist_ok=True)
        resolver.write_text(text)


def share(path, scratch):
    """Shows a cached file or folder, read-only, at a path that the ordinary user can reach."""
    place = scratch / path.name
    if path.is_dir():
        place.mkdir()
    else:
        place.touch()
    system.run("mount", "--bind", "--read-only", path, place)
    return place


def make_network():
    """Gives what runs a command in a network with no way out. `ip netns exec` remounts /sys."""
    system.run("ip", "netns", "add", "rig")
    network = ["/usr/bin/nsenter", "--net=/run/netns/rig"]
    system.run(*network, "ip", "link", "set", "lo", "up")
    return network


def user_for(name, scratch):
    """What runs a command as the user of the rig of this name: root, `-rootless` or `-bare`."""
    if not name.endswith(("-rootless", "-bare")):
        return []
    user = add_user(scratch)
    if name.endswith("-bare"):
        for table in ("subuid", "subgid"):
            Path("/etc", table).write_text("")
        for program in filter(None, map(shutil.which, ("newuidmap", "newgidmap"))):
            system.run("mount", "--bind", os.devnull, program)
        os.environ["SANDBOXER_TEST_EMULATED"] = "1"
    return user


def add_user(scratch):
    """Makes the ordinary user, and gives what runs a command as that user."""
    home, runtime = scratch / "home", scratch / "runtime"
    for folder in (home, runtime):
        folder.mkdir(mode=0o700)
        os.chown(folder, UID, UID)
    (scratch / "etc").mkdir(mode=0o755)
    (scratch / "etc-work").mkdir()
    layers = f"lowerdir=/etc,upperdir={scratch}/etc,workdir={scratch}/etc-work"
    system.run("mount", "-t", "overlay", "-o", layers, "overlay", "/etc")
    for name, line in {
        "passwd": f"{USER}:x:{UID}:{UID}::{home}:/bin/sh",
        "group": f"{USER}:x:{UID}:",
        "subuid": f"{USER}:2000000:65536",
        "subgid": f"{USER}:2000000:65536",
    }.items():
        with open(f"/etc/{name}", "a") as file:
            print(line, file=file)
    cgroups.delegate(UID)
    path = f"{scratch}/bin:/usr/local/bin:/usr/bin:/bin:/usr/sbin"
    return [
        *("setpriv", f"--reuid={UID}", f"--regid={UID}", "--clear-groups", "env"),
        *("-u", "XDG_CONFIG_HOME", "-u", "XDG_DATA_HOME", "-u", "XDG_STATE_HOME"),
        *(f"HOME={home}", f"USER={USER}", f"XDG_RUNTIME_DIR={runtime}", f"PATH={path}"),
    ]
