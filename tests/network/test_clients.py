"""Real clients, with no setting of their own for the network or its certificates."""

import shutil
import subprocess
from pathlib import Path

import pytest

MODES = pytest.mark.parametrize(
    "network",
    [{"mode": "internet"}, {"allow": ["web.test", "web.test:22"]}],
    ids=["internet", "allowlist"],
)

JAVA = """
import java.net.URI;
import java.net.http.*;
class Get { public static void main(String[] args) throws Exception {
  var request = HttpRequest.newBuilder(URI.create("https://web.test/page")).build();
  var response = HttpClient.newHttpClient().send(request, HttpResponse.BodyHandlers.ofString());
  System.out.print(response.body());
} }
"""

CLIENTS = {
    "git": (
        """git clone -q https://web.test/repo.git by-https; curl -fsSO web.test/key; chmod 600 key
           ssh="ssh -i $PWD/key -o StrictHostKeyChecking=no"
           git -c "core.sshCommand=$ssh" clone -q root@web.test:repo by-ssh; cat by-*/file""",
        "cloned\ncloned\n",
    ),
    "npm": (
        """npm install --silent --no-audit --no-update-notifier --registry https://web.test/npm demo
           cat node_modules/demo/file""",
        "by npm\n",
    ),
    "cargo": (
        """cargo init -q --vcs none --name own; echo 'demo = "1"' >>Cargo.toml
           cargo fetch -q --config 'source.crates-io.replace-with="rig"' \\
               --config 'source.rig.registry="sparse+https://web.test/cargo/"'
           cat ~/.cargo/registry/src/*/demo-1.0.0/src/lib.rs""",
        "// by cargo\n",
    ),
    "java": (f"echo '{JAVA}' >Get.java; java Get.java", "hello\n"),
}


@MODES
def test_apt_and_pip_install_in_an_image_while_the_host_stays_out_of_reach(image_cli, ca, network):
    sandbox = image_cli.create(**network, ca_files=ca)
    script = """
        rm -rf /etc/apt/sources.list.d
        echo 'deb [trusted=yes] https://web.test/apt ./' >/etc/apt/sources.list
        apt-get update -qq --error-on=any; apt-get install -qq demo >/dev/null
        pip install -q --break-system-packages --index-url https://web.test/simple demo
        cat /usr/share/demo/file; python3 -m demo"""
    assert sandbox.sh(script) == "by apt\nby pip\n"
    assert sandbox.reach("127.0.0.1:8000", "10.77.0.1:80") == ["ECONNREFUSED"] * 2


@MODES
@pytest.mark.parametrize("client", CLIENTS)
def test_a_client_of_the_host_fetches(host_cli, ca, network, client):
    if not (program := shutil.which(client)):
        pytest.skip(f"this host has no {client}")
    # Where it is installed, which may be outside /usr.
    prefix = Path(program).parents[1]
    if client == "cargo":
        prefix = Path(subprocess.check_output(["rustc", "--print=sysroot"], text=True).strip())
    shown = [] if prefix.parts[:2] in [("/",), ("/", "usr")] else [str(prefix)]
    flags = ["--set", f"read_only={shown}", "--set", f"env.PATH={prefix}/bin:$PATH"]
    script, expected = CLIENTS[client]
    assert host_cli.create(*flags, **network, ca_files=ca).sh(script) == expected
