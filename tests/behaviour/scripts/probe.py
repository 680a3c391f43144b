"""Looks at the isolation from inside, and prints what it finds as JSON.

Every call is harmless even where it is allowed: its arguments are invalid, or it touches only this
process. So the probe also runs with no sandbox, which shows that it can tell the difference.
"""

import ctypes
import errno
import json
import os
import platform
import socket
from pathlib import Path

libc = ctypes.CDLL(None, use_errno=True)
libc.syscall.argtypes = [ctypes.c_long] * 7
COLUMN = ["x86_64", "aarch64"].index(platform.machine())
CLONE_NEWUSER, CLONE_FS, TIOCSTI, RLIMIT_CPU = 0x10000000, 0x200, 0x5412, 0
NO_PID = 2**31 - 1
LIMIT = (ctypes.c_uint64 * 2)()

# The call's number on each architecture, and its arguments.
CALLS = {
    "unshare_user": ((272, 97), [CLONE_NEWUSER | 1]),
    "clone_user": ((56, 220), [CLONE_NEWUSER | CLONE_FS]),
    "clone3": ((435, 435), []),
    "setns": ((308, 268), [-1]),
    "mount": ((165, 40), [1, 1, 1]),
    "keyctl": ((250, 219), [-1]),
    "bpf": ((321, 280), [-1]),
    "perf_event_open": ((298, 241), [0, 0, 0, 0, -1]),
    "io_uring_setup": ((425, 425), []),
    "inject_into_terminal": ((16, 29), [-1, TIOCSTI]),
    "inject_with_high_bits": ((16, 29), [-1, 1 << 32 | TIOCSTI]),
    "limit_another_process": ((302, 261), [NO_PID, RLIMIT_CPU, ctypes.addressof(LIMIT)]),
    "take_a_descriptor": ((438, 438), [-1]),
    "schedule_the_guest": ((203, 122), [os.getppid()]),
    "prioritise_the_guest": ((141, 140), [99, os.getppid()]),
    "prioritise_a_whole_user": ((141, 140), [2, NO_PID]),
    "packet_socket": ((41, 198), [socket.AF_PACKET, 0xFF]),
    "vsock": ((41, 198), [socket.AF_VSOCK, 0xFF]),
}


def call(numbers, arguments):
    result = libc.syscall(numbers[COLUMN], *arguments, *[0] * (6 - len(arguments)))
    return errno.errorcode[ctypes.get_errno()] if result == -1 else "ok"


def opens(path, flags=os.O_RDONLY):
    try:
        os.close(os.open(path, flags))
    except OSError:
        return False
    return True


status = dict(line.split(":\t", 1) for line in Path("/proc/self/status").read_text().splitlines())
mounts = [line.split() for line in Path("/proc/self/mounts").read_text().splitlines()]
parent = os.getppid()
report = {
    "uid": os.getuid(),
    "host_uid": int(Path("/proc/self/uid_map").read_text().split()[1]),
    "capabilities": sorted({status[f"Cap{kind}"] for kind in ("Inh", "Prm", "Eff", "Bnd", "Amb")}),
    "no_new_privs": status["NoNewPrivs"],
    "seccomp": status["Seccomp"],
    "namespaces": {
        kind: os.readlink(f"/proc/self/ns/{kind}")
        for kind in ("user", "mnt", "pid", "net", "ipc", "uts")
    },
    "parent": parent,
    "processes": sum(name.isdigit() for name in os.listdir("/proc")),
    "routes": Path("/proc/net/route").read_text().count("\n") - 1,
    "writable": sorted(
        path
        for _, path, kind, options, *_ in mounts
        if "rw" in options.split(",") and kind not in ("proc", "devpts") and os.path.isdir(path)
    ),
    "parent_is_open": {
        name: opens(f"/proc/{parent}/{name}") for name in ("mem", "environ", "fd", "root", "exe")
    },
    "sysctl_is_writable": opens("/proc/sys/kernel/core_pattern", os.O_WRONLY),
    "calls": {name: call(*spec) for name, spec in CALLS.items()},
}
print(json.dumps(report))
