"""The mode `internet`."""

import os
import signal
import subprocess
import time
from pathlib import Path

WEB = "44.128.0.10"
# The host's own addresses, and then its neighbours', private and public.
NEARBY = [
    *("10.77.0.2:8000", "44.128.9.2:8000", "3ffe:9::2:8000", "host.test:8000"),
    *("10.77.0.1:80", "intranet.test:80", "44.128.9.1:80", "3ffe:9::1:80"),
]


def test_public_servers_answer_and_nothing_near_the_host_does(cli):
    sandbox = cli.create("--network", "internet")
    status = sandbox.call("get")
    assert (status["enforced"]["network"], status["warnings"]) == ("internet", [])
    assert sandbox.reach("web.test:80", "six.test:443", f"{WEB}:7") == ["ok"] * 3
    assert sandbox.sh("curl -fsS web.test/page; env | grep -ci _proxy || true") == "hello\n0\n"
    blocked = [*NEARBY, "127.0.0.1:8000", "rebound.test:8000"]
    assert sandbox.reach(*blocked) == ["ECONNREFUSED"] * len(blocked)

    sandbox.call("network", "--allow", "10.77.0.0/24:*", "--allow", "44.128.9.0/24:*")
    sandbox.call("network", "--allow", "3ffe:9::/64:*")
    assert sandbox.reach(*NEARBY) == ["ok"] * len(NEARBY)


def test_an_address_that_only_a_route_gives_the_host_is_out_of_reach(one_cli):
    sandbox = one_cli.create("--network", "internet")
    assert sandbox.reach("44.128.8.1:8000", "3ffe:8::1:8000") == ["ECONNREFUSED"] * 2
    entries = [entry for entry in sandbox.call("audit") if entry["op"] == "egress"]
    assert [entry["outcome"] for entry in entries] == ["not_granted"] * 2
    sandbox.call("network", "--allow", "44.128.8.1:8000")
    assert sandbox.reach("44.128.8.1:8000") == ["ok"]


def test_a_connect_has_its_true_result(one_cli):
    sandbox = one_cli.create("--network", "internet")
    targets = ["web.test:81", "six.test:81", "44.128.1.10:80", "3ffe::99:80", "missing.test:80"]
    expected = ["ECONNREFUSED", "ECONNREFUSED", "EHOSTUNREACH", "ENETUNREACH", "unknown"]
    assert sandbox.reach(*targets) == expected


def test_a_server_inside_takes_a_low_port_and_no_connection_that_is_for_another(cli):
    script = """
server = socket.create_server(("", 25))
assert connect("web.test:25").recv(99) == b"220 ready\\n"
for host in "127.0.0.1", "192.0.0.2":
    with connect(f"{host}:25"):
        server.accept()
print("done")
"""
    assert cli.create("--network", "internet").python(script) == "done\n"


def test_connections_open_and_end_as_on_a_real_network(one_cli):
    script = """
import os, threading, time
idle = connect("web.test:7")

peer = connect("web.test:25")
print(peer.recv(99))
peer.sendall(bytes(5_000_000))
peer.shutdown(socket.SHUT_WR)
print(peer.makefile("rb").read())

peer = connect("web.test:26")
peer.sendall(b"x")
time.sleep(0.2)
print(peer.recv(99), outcome(lambda: peer.recv(99)))

peer, noise = connect("six.test:7"), os.urandom(50_000_000)
send = lambda: (peer.sendall(noise), peer.shutdown(socket.SHUT_WR))
threading.Thread(target=send).start()
print(peer.makefile("rb").read() == noise)
time.sleep(1.2)
echoes(idle)
"""
    assert one_cli.create("--network", "internet").python(script).splitlines() == [
        r"b'220 ready\n'",
        r"b'5000000 bytes\n'",
        "b'the start' ECONNRESET",
        "True",
    ]


def test_a_reader_that_pauses_loses_nothing(one_cli):
    script = """
import time
peer = connect("web.test:19")
peer.sendall(b"1\\n")
peer.shutdown(socket.SHUT_WR)
answer = peer.makefile("rb")
for _ in range(16):
    time.sleep(0.05)
    assert len(answer.read(1 << 16)) == 1 << 16
print(answer.read())
"""
    assert one_cli.create("--network", "internet").python(script) == "b''\n"


def test_udp_reaches_public_servers(one_cli):
    script = """
for host in "44.128.0.10", "six.test":
    echoes(datagrams(host))
    echoes(datagrams(host), bytes(20_000))
    print(outcome(lambda: echoes(datagrams(host, 8))))
batch = datagrams("44.128.0.10")
batch.setsockopt(socket.SOL_UDP, 103, 2)  # UDP_SEGMENT
batch.send(b"aabb")
print(batch.recv(9), batch.recv(9), outcome(lambda: echoes(datagrams("10.77.0.1"))))
"""
    sandbox = one_cli.create("--network", "internet")
    assert sandbox.python(script) == "ECONNREFUSED\nECONNREFUSED\nb'aa' b'bb' EHOSTUNREACH\n"
    sandbox.call("network", "--allow", "10.77.0.1:7")
    assert sandbox.python(script).endswith(" ok\n")


def test_dns_has_every_kind_of_record_and_long_answers(one_cli):
    script = """
def query(name):
    return bytes([0, 7, 1, 0, 0, 1, *bytes(6), len(name), *name, 4, *b"test", 0, 0, 16, 0, 1])
server = datagrams("192.0.0.1", 53)
server.send(query(b"web"))
assert server.recv(999).endswith(b"hello")
server.send(query(b"long"))
assert server.recv(999)[2] & 2, "it is not marked as truncated"
server = connect("192.0.0.1:53")
server.sendall(bytes([0, len(query(b"long"))]) + query(b"long"))
print(server.recv(int.from_bytes(server.recv(2), "big"), socket.MSG_WAITALL).count(b"x" * 250))
"""
    assert one_cli.create("--network", "internet").python(script) == "8\n"


def test_a_gateway_that_dies_fails_closed_and_can_be_replaced(cli):
    sandbox = cli.create("--network", "internet")
    script = 'peer = connect("web.test:7"); print(); print(outcome(lambda: peer.recv(1)))'
    with sandbox.start_python(script) as client:
        client.stdout.readline()
        os.kill(sandbox.gateway(), signal.SIGKILL)
        assert client.stdout.read() == "ECONNRESET\n"
    while "eth0" in sandbox.sh("cat /proc/net/dev"):
        time.sleep(0.05)
    status = sandbox.call("get")
    assert status["enforced"]["network"] == "none" and "gateway has ended" in status["warnings"][0]
    assert sandbox.reach(f"{WEB}:80") == ["ENETUNREACH"]
    assert "gateway has ended" in sandbox.attempt("curl web.test").stderr
    assert sandbox.call("network")["warnings"] == []
    assert sandbox.reach("web.test:80") == ["ok"]


def test_a_flood_is_bounded_and_slows_no_other_sandbox(host_cli):
    script = """
import os, random, resource, select
resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
noise, sender = random.Random(1), socket.socket(type=socket.SOCK_DGRAM)
for number in range(20_000):
    sender.sendto(noise.randbytes(number % 200), ("192.0.0.1", 53))
    sender.sendto(b"x", ("44.128.0.10", 10_000 + number))
held = []
for _ in range(1100):
    held.append(peer := socket.socket())
    peer.setblocking(False)
    peer.connect_ex(("44.128.0.10", 7))
    waiting = select.poll()
    waiting.register(peer, select.POLLOUT)
    if not waiting.poll(1500):
        break
print(len(held) - 1)
input()
held[0].close()
print(len(waiting.poll(20_000)))
"""
    flooded, other = (host_cli.create("--network", "internet") for _ in range(2))
    with flooded.start_python(script) as flood:
        assert flood.stdout.readline() == "1024\n"
        process = Path(f"/proc/{flooded.gateway()}")
        assert len(list((process / "fd").iterdir())) < 2 * 1024 + 256 + 128 + 32
        status = dict(line.split(":") for line in (process / "status").read_text().splitlines())
        assert int(status["RssAnon"].split()[0]) < 32 << 10
        assert other.sh("curl -fsS web.test/page") == "hello\n"
        assert flood.communicate("\n")[0] == "1\n"
    assert len(flooded.call("audit")) < 250


def test_with_no_interface_package_managers_go_through_the_proxy(host_cli, ca):
    # The sandbox's is the one network namespace that this user namespace may have.
    limit = "echo 1 >/proc/sys/user/max_net_namespaces"
    flags = ["--network", "internet", "--set", f"network.ca_files={ca}"]
    script = """
        curl -fsS https://web.test/page; curl -sS intranet.test; cd
        pip download -q --index-url https://web.test/simple demo; ls
        curl -s --noproxy '*' 44.128.0.10 || echo not direct"""
    with subprocess.Popen(["unshare", "--user", "--mount", "cat"], stdin=subprocess.PIPE) as holder:
        process = Path(f"/proc/{holder.pid}")
        while (process / "uid_map").read_text():
            time.sleep(0.01)
        for name in ("uid_map", "gid_map"):
            (process / name).write_text("0 0 4000000000")
        enter = [
            "nsenter",
            f"--target={holder.pid}",
            "--user",
            "--mount",
            "sh",
            "-c",
            f'{limit}; exec "$@"',
            "sh",
        ]
        argv = [*enter, *host_cli.program, "run", *flags, "--", "sh", "-c", script]
        done = subprocess.run(argv, capture_output=True, text=True, check=False)
    assert "only programs that use http_proxy" in done.stderr, done.stderr
    page, refusal, wheel, last = done.stdout.splitlines()
    assert (page, wheel, last) == ("hello", "demo-1-py3-none-any.whl", "not direct")
    assert 'add "10.77.0.1" to network.allow' in refusal
