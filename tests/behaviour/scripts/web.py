"""Serves a page, a wheel and a git repo on loopback, and prints its plain and its TLS port.

The certificate to trust is left in `trust/ca.pem`.
"""

import http.server
import os
import ssl
import subprocess
import threading
import zipfile

PREPARE = """
    mkdir -p trust site/simple/demo; echo hello >site/page
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost \
        -addext subjectAltName=DNS:localhost,IP:127.0.0.1 -keyout key.pem -out trust/ca.pem
    git init -q repo; cd repo; echo cloned >file; git add .; git commit -qm first
    git clone -q --bare . ../site/repo.git; git -C ../site/repo.git update-server-info
"""
subprocess.run(["sh", "-ec", PREPARE], check=True, capture_output=True)
with zipfile.ZipFile("site/simple/demo/demo-1-py3-none-any.whl", "w") as wheel:
    wheel.writestr("demo-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: demo\nVersion: 1\n")
    wheel.writestr("demo-1.dist-info/WHEEL", "Wheel-Version: 1.0\n")


class Quiet(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


plain, tls = (http.server.ThreadingHTTPServer(("127.0.0.1", 0), Quiet) for _ in range(2))
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("trust/ca.pem", "key.pem")
tls.socket = context.wrap_socket(tls.socket, server_side=True)
os.chdir("site")
threading.Thread(target=tls.serve_forever).start()
print([plain.server_port, tls.server_port], flush=True)
plain.serve_forever()
