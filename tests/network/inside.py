"""What the scripts that run inside a sandbox start with."""

import errno
import socket


def connect(target):
    host, port = target.rsplit(":", 1)
    return socket.create_connection((host, int(port)), timeout=10)


def outcome(action):
    try:
        action()
    except socket.gaierror:
        return "unknown"
    except OSError as error:
        return errno.errorcode.get(error.errno, "timeout")
    return "ok"


def reach(target):
    return outcome(lambda: connect(target).close())


def datagrams(host, port=7):
    family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
    peer = socket.socket(family, kind)
    peer.settimeout(10)
    peer.connect(address)
    return peer


def echoes(peer, data=b"x"):
    peer.sendall(data)
    assert peer.recv(1 << 16) == data
