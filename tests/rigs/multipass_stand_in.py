"""Stands in for the `multipass` command, with a container for each instance.

It takes only the flags that Multipass documents, and keeps its rules: `exec` goes through a shell
and starts a stopped instance, only a stopped one is cloned or resized, and a clone shares nothing
and gets a new host key. As in the real client, `exec` loses what does not fit one SSH window.
"""

import argparse
import contextlib
import json
import os
import shlex
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

SIZES = {"cpus": 1, "memory": 1 << 30, "disk": 5 << 30}
WINDOW = 2 << 20
BOOT = """
    [ "$(cat /etc/instance)" = "$0" ] || {
        rm -f /etc/ssh/ssh_host_*; ssh-keygen -qt ed25519 -N '' -f /etc/ssh/ssh_host_ed25519_key
        echo "$0" >/etc/instance
    }
    mkdir -p /run/sshd; exec /usr/sbin/sshd -D -o UsePAM=no
"""
# Root in there needs what `enclose` needs. The limits are for the cases that fork or kill freely.
MACHINE = "--cap-add=SYS_ADMIN --security-opt=apparmor=unconfined --pids-limit=2048 --memory=2g"


def docker(*args):
    done = subprocess.run(["docker", *args], capture_output=True, text=True, check=False)
    if done.returncode:
        fail(done.stderr)
    return done.stdout.strip()


def fail(why):
    sys.exit(f"{sys.argv[1]} failed: {why}")


def note(name):
    return Path(__file__).with_name(f"instance-{name}.json")


def sizes(name):
    if not note(name).exists():
        fail(f'The following errors occurred:\ninstance "{name}" does not exist')
    return json.loads(note(name).read_text())


def is_running(name):
    sizes(name)
    return docker("inspect", "--format={{.State.Running}}", name) == "true"


def create(name, image, size):
    options = [f"--name={name}", "--stop-timeout=0", "--pull=never", *MACHINE.split()]
    docker("create", *options, image, "sh", "-c", BOOT, name)
    note(name).write_text(json.dumps(size))


def address(name):
    return docker("inspect", "--format={{.NetworkSettings.Networks.bridge.IPAddress}}", name)


def boot(name):
    """Returns once its SSH server answers."""
    docker("start", name)
    for _ in range(600):
        with contextlib.suppress(OSError), socket.create_connection((address(name), 22), 5):
            return
        time.sleep(0.05)
    fail("timed out waiting for response")


def launch(args):
    create(args.name, args.image, {key: getattr(args, key) or SIZES[key] for key in SIZES})
    boot(args.name)


def start(args):
    if not is_running(args.instance):
        boot(args.instance)


def stop(args):
    sizes(args.instance)
    docker("stop", args.instance)


def exec_(args):
    start(args)
    argv = ["docker", "exec", "-i", "--workdir=/root", args.instance]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command = subprocess.Popen([*argv, "sh", "-c", shlex.join(args.command)], bufsize=0, **pipes)

    def send():
        with contextlib.suppress(OSError), command.stdin:
            pass_on(0, command.stdin.fileno())

    threading.Thread(target=send, daemon=True).start()
    if not pass_on(command.stdout.fileno(), 1):
        threading.Event().wait()
    os._exit(command.wait())


def pass_on(source, sink):
    """Copies at most one window, and says whether that was all."""
    room = WINDOW
    while room and (chunk := os.read(source, min(room, 4096))):
        room -= os.write(sink, chunk)
    return room > 0


def clone(args):
    if is_running(args.instance):
        fail("Multipass can only clone stopped instances.")
    create(args.name, docker("commit", args.instance), sizes(args.instance))


def set_(args):
    key, value = args.setting.split("=")
    _, name, key = key.split(".")
    if is_running(name):
        fail("Instance must be stopped for modification")
    note(name).write_text(json.dumps({**sizes(name), key: int(value)}))


def delete(args):
    sizes(args.instance)
    docker("rm", "--force", args.instance)
    note(args.instance).unlink()


def info(args):
    size, found = sizes(args.instance), {"state": "Stopped", "cpu_count": "", "memory": {}}
    disk = {}
    if is_running(args.instance):
        memory = {"used": 1 << 27, "total": size["memory"] * 19 // 20}
        found = {"state": "Running", "cpu_count": str(size["cpus"]), "memory": memory}
        found["ipv4"] = [address(args.instance)]
        disk = {"used": str(1 << 30), "total": str(size["disk"] * 19 // 20)}
    print(json.dumps({"errors": [], "info": {args.instance: {**found, "disks": {"sda1": disk}}}}))


def list_(_):
    names = [path.stem.removeprefix("instance-") for path in note("").parent.glob("instance-*")]
    print(json.dumps({"list": [{"name": name} for name in names]}))


def main():
    parser = argparse.ArgumentParser(prog="multipass")
    verbs = parser.add_subparsers(required=True)

    def verb(name, action, /, *positionals, **options):
        own = verbs.add_parser(name, allow_abbrev=False)
        own.set_defaults(action=action)
        for positional in positionals:
            own.add_argument(positional, nargs="+" if positional == "command" else None)
        for option, kind in options.items():
            how = {"action": "store_true"} if kind is bool else {"type": kind}
            own.add_argument(f"--{option.replace('_', '-')}", **how)

    verb("launch", launch, "image", name=str, cpus=int, memory=int, disk=int, timeout=int)
    verb("start", start, "instance")
    verb("stop", stop, "instance", force=bool)
    verb("exec", exec_, "instance", "command", no_map_working_directory=bool)
    verb("clone", clone, "instance", name=str)
    verb("set", set_, "setting")
    verb("delete", delete, "instance", purge=bool)
    verb("info", info, "instance", format=str)
    verb("list", list_, format=str)
    verb("help", lambda args: verbs.choices[args.verb].print_help(), "verb")
    args = parser.parse_args()
    args.action(args)


if __name__ == "__main__":
    main()
