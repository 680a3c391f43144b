"""Makes traced calls as a user, on several threads, in a storm of signals. Prints any fault."""

import contextlib
import ctypes
import errno
import itertools
import os
import select
import signal
import socket
import struct
import threading
import time

libc = ctypes.CDLL(None, use_errno=True)
ROUNDS = 1500
faults = []


def expect(name, result, expected=0):
    # Python would hide an `EINTR`, so each call goes through ctypes.
    if result != expected:
        faults.append((name, result, ctypes.get_errno()))


def work(name):
    buffer = ctypes.create_string_buffer(256)
    for _ in range(ROUNDS):
        # A call that ran twice would find its own result.
        expect("mkdir", libc.mkdir(name, 0o700))
        expect("stat", libc.stat(name, buffer))
        expect("owner", int.from_bytes(buffer[28:32], "little"), 5)
        expect("open", libc.close(libc.open(name + b"/file", os.O_CREAT | os.O_EXCL, 0o600)))
        expect("unlink", libc.unlink(name + b"/file"))
        expect("rmdir", libc.rmdir(name))
        expect("getuid", libc.getuid(), 5)


def storm(*signals):
    parent = os.getpid()
    if os.fork():
        return
    with contextlib.suppress(ProcessLookupError):
        for number in itertools.cycle(signals):
            os.kill(parent, number)
            time.sleep(0.0001)
    os._exit(0)


os.chdir("/tmp")
signal.signal(signal.SIGUSR1, lambda *_: None)
storm(signal.SIGUSR1, signal.SIGSTOP, signal.SIGWINCH, signal.SIGCONT)
os.setresuid(5, 5, 5)
threads = [threading.Thread(target=work, args=[b"folder-%d" % number]) for number in range(3)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()

# A signal that is ignored interrupts no wait, and does not put off its end.
if (waiter := os.fork()) == 0:
    storm(signal.SIGWINCH, signal.SIGCONT)
    poll, started = select.epoll(), time.monotonic()
    expect("epoll_wait", libc.epoll_wait(poll.fileno(), ctypes.create_string_buffer(12), 1, 200))
    expect("its time", time.monotonic() - started >= 0.2, True)
    near, far = socket.socketpair()
    near.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 0, 100_000))
    expect("recv", (libc.recv(near.fileno(), None, 1, 0), ctypes.get_errno()), (-1, errno.EAGAIN))
    print(faults[:5], flush=True)
    os._exit(0)
os.waitpid(waiter, 0)
# Python would take its handler away first.
os._exit(0)
