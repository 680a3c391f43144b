"""The service against its own document, with requests that schemathesis makes up."""

import contextlib
import selectors
import socket
import socketserver
import subprocess
import sys
import threading

import pytest
from service import Service


class Relay(socketserver.BaseRequestHandler):
    """Schemathesis speaks only TCP."""

    def handle(self):
        with contextlib.suppress(ConnectionError):
            self.relay()

    def relay(self):
        self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with self.server.service.connect() as inner, selectors.DefaultSelector() as selector:
            selector.register(inner, selectors.EVENT_READ, self.request)
            selector.register(self.request, selectors.EVENT_READ, inner)
            while True:
                for key, _ in selector.select():
                    if not (data := key.fileobj.recv(65536)):
                        return
                    key.data.sendall(data)


@pytest.mark.timeout(300)
def test_the_service_keeps_to_its_document(tmp_path, broker):
    service = Service(tmp_path, "--max-sandboxes", "20")
    box, doomed = service.create(), service.create()
    (tmp_path / "schemathesis.toml").write_text(f"""
        headers = {{ Authorization = "Bearer {box.token}" }}
        parameters = {{ "path.id" = "{box.id}" }}
        # A request that fits the schema can still name no file, or another identity.
        checks.positive_data_acceptance.enabled = false
        [[operations]]
        include-name = [
            "DELETE /v1/sandboxes/{{id}}",
            "POST /v1/sandboxes/{{id}}/ttl",
            "POST /v1/sandboxes/{{id}}/stop",
            "POST /v1/sandboxes/{{id}}/resume",
        ]
        headers = {{ Authorization = "Bearer {doomed.token}" }}
        parameters = {{ "path.id" = "{doomed.id}" }}
    """)
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as relay:
        relay.service, relay.daemon_threads = service, True
        threading.Thread(target=relay.serve_forever).start()
        url = f"http://127.0.0.1:{relay.server_address[1]}/v1/openapi.json"
        options = ["--seed=8", "--max-examples=25", "--phases=coverage,fuzzing", "--no-color"]
        argv = [sys.executable, "-m", "schemathesis.cli", "run", url, *options]
        done = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True, check=False)
        relay.shutdown()
    assert service.stop() == 0
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Tested: 19" in done.stdout, done.stdout
    assert {"exec", "write_file", "diff", "snapshot"} <= {it.op for it in broker.audit(box.id)}
