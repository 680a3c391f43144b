"""What stands around a registry: logins, certificates, proxies, and faults on the way to it."""

import base64
import contextlib
import http.client
import json
import os
import select
import socket
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlparse

REGISTRY = os.environ.get("SANDBOXER_TEST_REGISTRY")
LOGIN = base64.b64encode(b"ada:secret").decode()
# Of "secret".
BCRYPT = "$2y$04$/1nWoj9H/S7VI.AFrsvl2.kLhv7UcS2N4LG1UsSa/LtkzUpJyYdTm"


class Handler(BaseHTTPRequestHandler):
    def answer(self, status, body=b"", headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serve(handle):
    """Gives the address of a server that calls `handle` with each request."""
    methods = dict.fromkeys(["do_GET", "do_HEAD", "do_CONNECT"], handle)
    with ThreadingHTTPServer(("127.0.0.1", 0), type("Handler", (Handler,), methods)) as server:
        server.handle_error = lambda *_: None
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def from_the_registry(request):
    """The rig's registry's status, body and headers for a request."""
    with contextlib.closing(http.client.HTTPConnection(REGISTRY)) as connection:
        connection.request(request.command, request.path, headers=dict(request.headers))
        response = connection.getresponse()
        return response.status, response.read(), dict(response.getheaders())


def tunnel(request, address):
    host, port = address.split(":")
    with socket.create_connection((host, int(port))) as upstream:
        request.answer(200)
        other = {upstream: request.connection, request.connection: upstream}
        while data := (ready := select.select(list(other), [], [])[0][0]).recv(1 << 16):
            other[ready].sendall(data)


def certificate(folder):
    """A key, and a certificate for it that is its own authority."""
    key, cert = folder / "key.pem", folder / "cert.pem"
    names = "subjectAltName=DNS:registry.test,IP:127.0.0.1"
    options = ["-subj", "/CN=rig", "-addext", names, "-addext", "basicConstraints=CA:FALSE"]
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *options]
    subprocess.run([*command, "-keyout", key, "-out", cert], check=True, capture_output=True)
    return key, cert


@contextlib.contextmanager
def registry(folder, tls=None, **settings):
    """Gives the address of a further registry."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    listen = {"addr": f"127.0.0.1:{port}"}
    if tls:
        listen["tls"] = {"key": str(tls[0]), "certificate": str(tls[1])}
    storage = {"filesystem": {"rootdirectory": str(folder / "registry")}}
    config = folder / "registry.yml"
    config.write_text(
        json.dumps({"version": "0.1", "storage": storage, "http": listen, **settings})
    )
    quiet = dict.fromkeys(["stdout", "stderr"], subprocess.DEVNULL)
    with subprocess.Popen(["docker-registry", "serve", config], **quiet) as server:
        try:
            while server.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.02)
            yield listen["addr"]
        finally:
            server.kill()


def with_passwords(folder):
    (folder / "htpasswd").write_text(f"ada:{BCRYPT}\n")
    return registry(folder, auth={"htpasswd": {"realm": "rig", "path": str(folder / "htpasswd")}})


@contextlib.contextmanager
def with_tokens(folder):
    """Anyone gets a token for the repository `public`, and only ada for others."""
    key, cert = certificate(folder)

    def encode(data):
        data = data if isinstance(data, bytes) else json.dumps(data).encode()
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    def issue(request):
        login = request.headers.get("Authorization")
        if login not in (None, f"Basic {LOGIN}"):
            return request.answer(401, b"wrong password")
        scopes = [it.split(":") for it in parse_qs(urlparse(request.path).query).get("scope", [])]
        access = [
            {"type": kind, "name": name, "actions": actions.split(",")}
            for kind, name, actions in scopes
            if login or name == "public"
        ]
        now = int(time.time())
        claims = {"iss": "rig", "aud": "rig", "nbf": now - 9, "exp": now + 300, "access": access}
        chain = ["".join(cert.read_text().splitlines()[1:-1])]
        signed = encode({"typ": "JWT", "alg": "RS256", "x5c": chain}) + b"." + encode(claims)
        signature = subprocess.check_output(["openssl", "dgst", "-sign", key], input=signed)
        token = (signed + b"." + encode(signature)).decode()
        return request.answer(200, json.dumps({"token": token}).encode())

    with serve(issue) as issuer:
        token = {"realm": f"http://{issuer}/", "service": "rig", "issuer": "rig"}
        with registry(folder, auth={"token": {**token, "rootcertbundle": str(cert)}}) as address:
            yield address
