"""The servers of the rig's internet, on every address: `internet_servers.py FOLDER`."""

import base64
import contextlib
import hashlib
import http.server
import os
import socket
import ssl
import struct
import sys
import threading

WEBSOCKET_GUID = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"


class Site(http.server.SimpleHTTPRequestHandler):
    """It keeps connections alive, whatever `Connection` says, as some servers do."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def reply(self, body):
        self.send_response(200)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        if key := self.headers["Sec-WebSocket-Key"]:
            self.echo_one_frame(key)
        elif self.path == "/headers":
            self.reply(str(self.headers).encode())
        elif self.path == "/rest":
            self.show_what_follows()
        else:
            super().do_GET()

    def do_PUT(self):
        self.reply(self.rfile.read(int(self.headers["Content-Length"])))

    def show_what_follows(self):
        """Answers with what comes after the request, in hex, so that no filter knows it."""
        self.send_response(200)
        self.end_headers()
        self.connection.settimeout(0.5)
        with contextlib.suppress(TimeoutError):
            self.wfile.write(self.rfile.read1().hex().encode())
        self.close_connection = True

    def echo_one_frame(self, key):
        digest = hashlib.sha1((key + WEBSOCKET_GUID).encode()).digest()
        self.send_response(101)
        self.send_header("Upgrade", "websocket")
        self.send_header("Connection", "Upgrade")
        self.send_header("Sec-WebSocket-Accept", base64.b64encode(digest).decode())
        self.end_headers()
        kind, length, *mask = self.rfile.read(6)
        masked = self.rfile.read(length & 127)
        text = [byte ^ mask[at % 4] for at, byte in enumerate(masked)]
        self.wfile.write(bytes([kind, len(text), *text]))
        self.close_connection = True


def web(peer):
    Site(peer, ("", 0), None)


def web_with_tls(peer):
    with TLS.wrap_socket(peer, server_side=True) as secure:
        web(secure)


def echo(peer):
    while data := peer.recv(1 << 16):
        peer.sendall(data)


def speak_first_and_last(peer):
    """Greets, and answers only once the client has ended its direction."""
    peer.sendall(b"220 ready\n")
    peer.sendall(b"%d bytes\n" % len(peer.makefile("rb").read()))


def answer_and_reset(peer):
    peer.sendall(b"the start")
    peer.recv(1)
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def zeros(peer):
    """Sends as many MiB as the client asks for."""
    block = bytes(1 << 20)
    for _ in range(int(peer.makefile().readline())):
        peer.sendall(block)


def serve(port, handle):
    def answer(peer):
        with peer, contextlib.suppress(OSError, ValueError):
            handle(peer)

    def accept():
        while True:
            peer, _ = server.accept()
            if handle is greet:
                answer(peer)
            else:
                threading.Thread(target=answer, args=[peer]).start()

    family = socket.AF_INET6
    server = socket.create_server(("", port), family=family, backlog=4096, dualstack_ipv6=True)
    threading.Thread(target=accept).start()


def greet(peer):
    """For the benchmark of short connections, and so with no thread of its own."""
    peer.sendall(b"hello\n")


def echo_datagrams(address):
    """One socket for each address, so that an answer comes from the one that was asked."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    server = socket.socket(family, socket.SOCK_DGRAM)
    server.bind((address, 7))
    while True:
        server.sendto(*server.recvfrom(1 << 16))


os.chdir(sys.argv[1])
TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
TLS.load_cert_chain("site.pem", "key.pem")
os.chdir("site")
for address in ("44.128.0.10", "3ffe::10", "10.77.0.1"):
    threading.Thread(target=echo_datagrams, args=[address]).start()
PORTS = {7: echo, 13: greet, 19: zeros, 25: speak_first_and_last, 26: answer_and_reset}
for port, handle in {**PORTS, 443: web_with_tls, 80: web}.items():
    serve(port, handle)
threading.Event().wait()
