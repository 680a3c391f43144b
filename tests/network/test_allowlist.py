"""The mode `allowlist`, and changing the mode."""

import json

import pytest

# The two ways in which a client gets out.
BOTH_WAYS = pytest.mark.parametrize("curl", ["curl -fsS", "curl -fsS --noproxy '*'"])


def test_any_tcp_program_reaches_what_is_listed_and_nothing_else(cli, rig):
    sandbox = cli.create(allow=["web.test:7", "*.wild.test", "six.test:*", "44.128.0.11/32:25"])
    listed = ["web.test:7", "a.wild.test:443", "six.test:25", "44.128.0.11:25"]
    assert sandbox.reach(*listed) == ["ok"] * 4
    assert sandbox.reach("web.test:80", "44.128.0.10:7", "44.128.0.11:7") == ["ECONNREFUSED"] * 3
    assert sandbox.reach("never.test:80", "wild.test:80", "b.wild.test:80") == ["unknown"] * 3
    assert sandbox.attempt("curl -f never.test").returncode == 22
    asked = (rig / "dns.log").read_text()
    assert "b.wild.test" in asked and "never.test" not in asked
    udp = 'print(outcome(lambda: echoes(datagrams("web.test"))))'
    assert sandbox.python(udp) == "EHOSTUNREACH\n"


@BOTH_WAYS
def test_a_name_is_judged_by_the_address_that_it_leads_to(one_cli, curl):
    names = ["intranet.test:80", "rebound.test:8000", "host.test:8000"]
    sandbox = one_cli.create(allow=names)
    for name, entry in zip(names, ["10.77.0.1", "127.0.0.1:8000", "44.128.9.2:8000"], strict=True):
        refused = sandbox.attempt(f"{curl} {name}/page")
        assert refused.returncode and f'add "{entry}" to network.allow' in refused.stderr
        sandbox.call("network", "--allow", entry)
        assert sandbox.sh(f"{curl} {name}/page") == "hello\n"


@BOTH_WAYS
def test_an_allowed_names_address_opens_no_other_name(one_cli, ca, curl):
    sandbox = one_cli.create(allow=["web.test"], ca_files=ca)
    by_tls = f"{curl} --connect-to ::web.test: https://shared.test/page"
    by_http = f"{curl} -p --connect-to ::web.test: web.test/page shared.test/page"
    for script, first in (by_tls, ""), (by_http, "hello\n"):
        refused = sandbox.attempt(script)
        assert refused.stdout == first and 'add "shared.test" to network.allow' in refused.stderr
    sandbox.call("network", "--allow", "shared.test")
    assert sandbox.sh(f"{by_tls}; {by_http}") == "hello\n" * 3


def test_a_refusal_is_in_the_result_and_in_the_audit_log(one_cli):
    sandbox = one_cli.create("--allow", "web.test")
    script = "import socket; socket.create_connection(('web.test', 22))"
    hint = 'web.test:22 is not allowed; add "web.test:22" to network.allow'
    for _ in range(2):
        done = one_cli.run("--json", "exec", sandbox.id, "--", "python3", "-c", script)
        assert json.loads(done.stdout)["network_refusals"] == [hint]
    assert sandbox.attempt("false").stderr == ""
    [entry] = [entry for entry in sandbox.call("audit") if entry["op"] == "egress"]
    assert (entry["destination"], entry["outcome"]) == ("web.test:22", "not_granted")
    assert entry["hint"] == hint


def test_the_proxy_keeps_connections_alive_and_carries_websockets(one_cli):
    script = """
import http.client, os
address = os.environ["http_proxy"].removeprefix("http://")
client = http.client.HTTPConnection(address)
client.connect()
first = client.sock
for number in range(200):
    host = "other.test" if number % 10 == 5 else "web.test"
    client.request("GET", f"http://{host}/headers", headers={"Host": "shared.test"})
    assert client.getresponse().read().startswith(f"Host: {host}".encode())
    client.request("PUT", f"http://{host}/", body := bytes(number * 1000))
    assert client.getresponse().read() == body
assert client.sock is first

for target, path in (address, "http://web.test/"), ("web.test:80", "/"):
    peer = connect(target)
    upgrade = "Connection: Upgrade\\r\\nUpgrade: websocket\\r\\nSec-WebSocket-Key: a"
    peer.sendall(f"GET {path} HTTP/1.1\\r\\nHost: web.test\\r\\n{upgrade}\\r\\n\\r\\n".encode())
    print(peer.recv(999).split()[1], end=" ")
    peer.sendall(b"\\x81\\x82\\0\\0\\0\\0hi")
    print(peer.recv(99)[2:])
"""
    assert one_cli.create(allow=["web.test", "other.test"]).python(script) == "b'101' b'hi'\n" * 2


def test_a_server_inside_answers_by_each_of_its_names(one_cli):
    sandbox = one_cli.create(allow=["web.test"])
    script = "cd /tmp; echo own >page; exec python3 -m http.server --bind :: 8000"
    sandbox.call("spawn", "--", "sh", "-c", script)
    sandbox.sh("curl -s --retry 20 --retry-delay 1 --retry-connrefused 127.0.0.1:8000")
    urls = " ".join(f"{it}:8000/page" for it in ["0.0.0.0", "[::1]", "$(hostname)", "127.0.0.2"])
    assert sandbox.sh(f"curl -fsS {urls}; curl -fsS --noproxy x {urls}") == "own\n" * 8


def test_the_mode_changes_while_the_sandbox_runs_and_ends_what_it_forbids(cli):
    sandbox = cli.create()
    assert sandbox.reach("web.test:7", "44.128.0.10:7") == ["unknown", "ENETUNREACH"]
    sandbox.call("network", "--mode", "internet")
    script = """
peers = [connect("web.test:7"), connect("other.test:7"), datagrams("44.128.0.10")]
for _ in range(3):
    print(*(outcome(lambda: echoes(peer)) == "ok" for peer in peers))
    input()
"""
    changes = ["--mode allowlist --allow web.test:7 --allow six.test", "--deny web.test:7", ""]
    with sandbox.start_python(script) as client:
        for change, expected in zip(
            changes, ["True True True", "True False False", "False False False"], strict=True
        ):
            assert client.stdout.readline() == f"{expected}\n"
            status = sandbox.call("network", *change.split())
            print(file=client.stdin, flush=True)
    assert (status["enforced"]["network"], status["enforced"]["allow"]) == (
        "allowlist",
        ["six.test"],
    )

    sandbox.call("stop")
    sandbox.call("resume")
    assert sandbox.reach("six.test:80", "web.test:7") == ["ok", "unknown"]
    sandbox.call("network", "--mode", "none")
    refused = sandbox.attempt("curl six.test")
    assert refused.returncode == 6 and 'network.mode is "none"' in refused.stderr


def test_a_change_that_would_not_hold_is_refused_and_changes_nothing(one_cli):
    sandbox = one_cli.create(allow=["*.wild.test"])
    for change, cause in {
        "--deny a.wild.test": "would still be allowed by",
        "--deny web.test": "is not in network.allow",
        "--mode internet --deny *.wild.test": "reaches every public address",
        "--mode open": "cannot enter or leave",
        "--mode none --allow web.test": "has no effect",
        "--allow localhost:8000": "host_ports",
        "--allow https://web.test/path": "is not a name",
    }.items():
        refused = one_cli.run("network", sandbox.id, *change.split())
        assert refused.returncode and cause in refused.stdout, change
    assert sandbox.call("get")["enforced"]["allow"] == ["*.wild.test"]
    assert sandbox.reach("a.wild.test:80", "web.test:80") == ["ok", "unknown"]
