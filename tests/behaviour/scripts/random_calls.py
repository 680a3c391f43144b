"""Makes seeded random calls on ids, owners and permissions, and prints each answer.

random_calls.py FIRST_SEED COUNT. It starts as root.
"""

import ctypes
import errno
import os
import random
import shutil
import signal
import socket
import stat
import struct
import sys

libc = ctypes.CDLL(None, use_errno=True)
IDS = [0, 0, 1, 2, 3]
MODES = [0o777, 0o755, 0o700, 0o770, 0o644, 0o600, 0o666, 0o70, 0o7, 0o111, 0o500, 0]
MODES += [0o1777, 0o2775, 0o2777, 0o4755, 0o2755, 0o6755, 0o2644]
OPENS = [os.O_RDONLY, os.O_WRONLY, os.O_RDWR, os.O_RDWR | os.O_TRUNC, os.O_PATH, os.O_NOATIME]
OPENS += [os.O_CREAT, os.O_CREAT | os.O_WRONLY, os.O_CREAT | os.O_EXCL, os.O_DIRECTORY]
OPENS += [os.O_NOFOLLOW, os.O_TMPFILE | os.O_RDWR]
CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL, SETGID, SETUID = 1, 2, 8, 16, 32, 64, 128


def c(name, *args):
    if (result := getattr(libc, name)(*args)) == -1:
        raise OSError(ctypes.get_errno(), name)
    return result


def described(found):
    return stat.filemode(found.st_mode), found.st_uid, found.st_gid


def capabilities(*sets):
    header = ctypes.create_string_buffer(struct.pack("Ii", 0x20080522, 0))
    data = ctypes.create_string_buffer(struct.pack("6I", *(sets or (0, 0, 0)), 0, 0, 0))
    c("capset" if sets else "capget", header, data)
    return struct.unpack_from("3I", data)


def identity():
    with open("/proc/self/status") as file:
        lines = [line for line in file if line.startswith(("Uid", "Gid", "Groups", "Cap", "NoNew"))]
    owners = [described(os.stat(f"/proc/self/{name}")) for name in ("", "environ")]
    return os.getresuid(), os.getresgid(), os.getgroups(), capabilities(), lines, owners


def do_open(path, flags, mode):
    fd = os.open(path, flags | os.O_NONBLOCK, mode)
    try:
        # The kernel takes set-id bits away at the first write.
        if flags & (os.O_WRONLY | os.O_RDWR) and stat.S_ISREG(os.fstat(fd).st_mode):
            os.write(fd, b"\x7f")
        return described(os.fstat(fd))
    finally:
        os.close(fd)


def through_descriptor(path, call, *args):
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        return call(fd, *args)
    finally:
        os.close(fd)


def run(path):
    """What a program prints. Those that run at all are copies of `id`."""
    reader, writer = os.pipe()
    with open(reader) as output:
        try:
            pid = os.posix_spawn(path, ["id"], {}, file_actions=[(os.POSIX_SPAWN_DUP2, writer, 1)])
        finally:
            os.close(writer)
        return output.read(), os.waitpid(pid, 0)[1]


def bind(path):
    with socket.socket(socket.AF_UNIX) as own:
        own.bind(path)


def connect(path):
    with socket.socket(socket.AF_UNIX) as own:
        own.connect(path)


def peers():
    near, far = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
    with near, far:
        far.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        near.send(b"x")
        sender = far.recvmsg(1, 64)[1][0][2]
        peer = far.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        return [struct.unpack("3i", it)[1:] for it in (sender, peer)]


def shared_memory(key, flags):
    data = ctypes.create_string_buffer(256)
    c("shmctl", c("shmget", key, 4096, flags), 2, data)
    return struct.unpack_from("5I", data, 4)


def any_path(pick):
    names = "/".join(pick("aabbc") for _ in range(pick([1, 1, 1, 2, 2, 3])))
    return pick(["{}"] * 8 + ["{}/", "./{}", "{}/..", "/proc/self/cwd/{}"]).format(names)


def change_of_ids(pick):
    def one():
        return pick([*IDS, -1])

    def some():
        capabilities = [CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL, SETGID, SETUID]
        return sum({pick(capabilities) for _ in range(3)})

    kind = pick("uug")
    return pick(
        [
            (c, f"set{kind}id", pick(IDS)),
            (c, f"set{kind}id", pick(IDS)),
            (c, f"setre{kind}id", one(), one()),
            (c, f"setres{kind}id", one(), one(), one()),
            (c, f"setfs{kind}id", one()),
            (os.setgroups, [pick(IDS), pick(IDS)]),
            (c, "prctl", pick([8, 8, 38, 4]), 1, 0, 0, 0),
            (capabilities, *[some()] * 2, 0),
            (os.umask, pick([0, 0o22, 0o77])),
        ]
    )


def other_call(pick, seed, sleepers):
    path, other, mode = any_path(pick), any_path(pick), pick(MODES)
    owner = pick([*IDS, -1]), pick([*IDS, -1])
    return pick(
        [
            *[(os.mkdir, path, mode)] * 3,
            *[(do_open, path, pick(OPENS), mode)] * 5,
            *[(os.chmod, path, mode), (os.chown, path, *owner)] * 2,
            (os.lchown, path, *owner),
            (through_descriptor, path, os.fchown, *owner),
            (through_descriptor, path, os.fchmod, mode),
            (os.symlink, other, path),
            (os.mkfifo, path, mode),
            (os.link, path, other),
            *[(os.rename, path, other)] * 2,
            (c, "renameat2", -100, path.encode(), -100, other.encode(), pick([1, 2])),
            (os.unlink, path),
            (os.rmdir, path),
            (os.readlink, path),
            (lambda *args: described(os.stat(*args)), path),
            (lambda *args: described(os.lstat(*args)), path),
            (lambda *args: sorted(os.listdir(*args)), path),
            (through_descriptor, path, lambda fd: (os.fchdir(fd), os.chdir(f"/tmp/{seed}"))),
            (os.truncate, path, 0),
            (c, "faccessat", -100, path.encode(), pick(range(8)), pick([0, 0x200])),
            (lambda *args: os.utime(*args, follow_symlinks=False), path, pick([None, (1, 2)])),
            (os.setxattr, path, "user.note", b"x"),
            (os.getxattr, path, "user.note"),
            (os.removexattr, path, "user.note"),
            (os.listxattr, path),
            (lambda *args: shutil.copyfile("/usr/bin/id", *args) and None, path),
            *[(run, pick([f"./{path}", "./id"]))] * 2,
            (os.chmod, "id", mode),
            (os.chown, "id", *owner),
            (bind, path),
            (connect, path),
            (peers,),
            (shared_memory, seed * 4 + pick([1, 2]), pick([0, 0o1000]) | 0o600 | mode & 0o66),
            (lambda index: os.kill(sleepers[index], 0), pick(range(3))),
            (
                lambda index: os.geteuid() and os.readlink(f"/proc/{sleepers[index]}/cwd"),
                pick(range(3)),
            ),
            (identity,),
        ]
    )


def attempt(call, *args):
    try:
        answer = call(*args)
    except OSError as error:
        answer = errno.errorcode.get(error.errno, "refused")
    shown = [getattr(arg, "__name__", arg) for arg in (call, *args)]
    print(*shown, "=", answer, flush=True)


def in_a_child(work):
    if pid := os.fork():
        return pid
    try:
        work()
    finally:
        os._exit(0)


def start_sleeper(uid):
    reader, writer = os.pipe()

    def sleep():
        os.setgid(uid)
        os.setuid(uid)
        os.execv("/bin/sleep", ["sleep", "600"])

    pid = in_a_child(sleep)
    os.close(writer)
    os.read(reader, 1)
    return pid


def play(seed, sleepers):
    print("program", seed, flush=True)
    os.mkdir(f"/tmp/{seed}")
    os.chdir(f"/tmp/{seed}")
    os.chmod(".", 0o777)
    shutil.copy("/usr/bin/id", "id")
    for session in range(8):
        pick = random.Random(f"{seed}.{session}").choice

        def work(pick=pick):
            for step in range(40):
                changes = step < 2 or pick(range(12)) == 0
                attempt(*(change_of_ids(pick) if changes else other_call(pick, seed, sleepers)))
            attempt(identity)

        print("session", seed, session, flush=True)
        os.waitpid(in_a_child(work), 0)
    for folder, folders, files in sorted(os.walk(".")):
        for name in sorted(folders + files):
            attempt(lambda path: described(os.lstat(path)), f"{folder}/{name}")


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    started = [start_sleeper(uid) for uid in range(3)]
    for number in range(first, first + count):
        play(number, started)
    for sleeper in started:
        os.kill(sleeper, signal.SIGKILL)
