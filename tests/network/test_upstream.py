"""A host whose way out is a proxy, here tinyproxy; and certificates to trust."""

import subprocess
from pathlib import Path

import pytest

PROXY = "http://ann:s3cret@10.77.0.1:3128"
FETCH = "curl -fsS far.test/page far.test/page https://far.test/page"


@pytest.mark.parametrize("mode", ["internet", "allowlist"])
def test_the_way_out_is_the_proxy_and_its_password_stays_outside(one_cli, ca, mode):
    settings = {"mode": mode, "allow": ["far.test", "far.test:22", "intranet.test"], "ca_files": ca}
    assert one_cli.create(**settings).attempt(FETCH).returncode
    sandbox = one_cli.create(**settings, proxy=PROXY)
    assert sandbox.sh(f"{FETCH}; {FETCH} --noproxy '*'") == "hello\n" * 6
    assert sandbox.python('print(connect("far.test:22").recv(4))') == "b'SSH-'\n"

    # The proxy could reach each of these.
    for url in "intranet.test", "10.77.0.1", "10.77.0.1:3128":
        assert sandbox.attempt(f"curl -fsS {url}/page").returncode
    assert sandbox.attempt("curl -fsS -X TRACE far.test").returncode == 22

    seen = sandbox.sh("env; curl -fsS far.test/headers")
    seen += str(sandbox.call("get")) + str(sandbox.call("audit"))
    seen += Path(f"/proc/{sandbox.gateway()}/cmdline").read_text()
    assert "s3cret" not in seen and "YW5uOnMzY3JldA" not in seen


@pytest.mark.parametrize("way", ["127.0.0.1:3128", "far.test:80"])
def test_a_pipelined_request_does_not_take_the_password_to_the_server(one_cli, way):
    script = f"""
peer = connect("{way}")
peer.sendall(b"GET http://far.test/rest HTTP/1.1\\r\\nHost: far.test\\r\\n\\r\\n" * 2)
head, rest = peer.makefile("rb").read().split(b"\\r\\n\\r\\n")
print(head.split()[1], bytes.fromhex(rest.decode()))
"""
    assert one_cli.create(allow=["far.test"], proxy=PROXY).python(script) == "b'200' b''\n"


def test_a_name_with_a_private_address_too_leads_to_no_public_one_past_the_proxy(one_cli):
    sandbox = one_cli.create(mode="internet", proxy=PROXY)
    assert sandbox.reach("mixed.test:7") == ["ECONNREFUSED"]
    sandbox.call("network", "--allow", "10.77.0.1:7")
    assert sandbox.reach("mixed.test:7") == ["ok"]


def test_the_proxy_can_come_from_the_environment(one_cli, ca):
    env = {"HTTPS_PROXY": PROXY, "no_proxy": ".web.test"}
    sandbox = one_cli.create(mode="internet", proxy="env", ca_files=ca, env=env)
    assert sandbox.sh(FETCH) == "hello\n" * 3
    sandbox.call("network", "--allow", "six.test")
    assert sandbox.sh(FETCH) == "hello\n" * 3
    # The proxy makes no tunnel to this port.
    assert sandbox.reach("web.test:7", "other.test:7") == ["ok", "EHOSTUNREACH"]


def test_a_wrong_password_is_named_in_the_audit_log(one_cli):
    sandbox = one_cli.create(mode="internet", proxy=PROXY.replace("s3cret", "wrong"))
    assert sandbox.reach("far.test:443") == ["EHOSTUNREACH"]
    assert "wants another user name or password" in str(sandbox.call("audit"))


def test_ca_files_add_to_the_systems_own_and_bring_no_key(cli, rig):
    assert cli.create(mode="internet").attempt("curl -fsS https://web.test/page").returncode == 60
    both = rig / "as-saved.pem"
    text = (rig / "ca-key.pem").read_text() + (rig / "ca.pem").read_text()
    both.write_bytes(f"\ufeffOur root:\n{text}".replace("\n", "\r\n").encode())
    sandbox = cli.create(mode="internet", ca_files=[str(both)])
    assert sandbox.sh("curl -fsS https://web.test/page") == "hello\n"
    bundle = sandbox.sh("cat $SSL_CERT_FILE")
    assert "PRIVATE" not in bundle and bundle.count("BEGIN CERTIFICATE") > 50


def test_a_file_that_is_no_pem_is_refused_with_the_fix(one_cli, rig):
    der = rig / "ca.der"
    convert = ["openssl", "x509", "-in", rig / "ca.pem", "-outform", "der", "-out", der]
    subprocess.run(convert, check=True)
    for path, cause in (der, "holds no certificate"), (rig / "gone.pem", "cannot be read"):
        refused = one_cli.run("create", *one_cli.flags, "--set", f"network.ca_files=['{path}']")
        assert refused.returncode and cause in refused.stdout and "openssl x509" in refused.stdout
