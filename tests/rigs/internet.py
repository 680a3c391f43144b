"""A host with an internet of its own: a second network namespace, which has no way out either.

The public addresses are from blocks that nobody routes. The rig's network is "the host".
"""

import json
import os
import sys
from pathlib import Path

from . import containers, images, sites
from .enclosure import Rig, add_user, make_network, share
from .system import run, script, start, wait_until

WEB, WEB6, OTHER = "44.128.0.10", "3ffe::10", "44.128.0.11"
# Only the proxy has a route to this, and only the proxy knows its name.
FAR = "44.128.1.10"
# On the host's own link: a private address, and public ones.
ROUTER, NEIGHBOUR, NEIGHBOUR6 = "10.77.0.1", "44.128.9.1", "3ffe:9::1"
HOST_PRIVATE, HOST_PUBLIC, HOST_PUBLIC6 = "10.77.0.2", "44.128.9.2", "3ffe:9::2"
# These are the host's too, by a route, and no interface has them.
HOST_ROUTED = ("44.128.8.0/24", "3ffe:8::/64")

NAMES = {
    "web.test": f"{WEB},{WEB6}",
    "shared.test": WEB,
    "a.wild.test": WEB,
    "six.test": WEB6,
    "other.test": OTHER,
    "intranet.test": ROUTER,
    "mixed.test": f"{ROUTER},{WEB6}",
    "host.test": HOST_PUBLIC,
    "rebound.test": "127.0.0.1",
}
PROXY = f"http://ann:s3cret@{ROUTER}:3128"

PACKAGES = (
    *("iproute2", "curl", "openssl", "dpkg-dev", "dnsmasq-base", "tinyproxy-bin"),
    *("openssh-server", "openssh-client"),
)
INTERNET = ["/usr/bin/nsenter", "--net=/run/netns/internet"]


def connect(host):
    run("ip", "netns", "add", "internet")
    outside = [
        "link set lo up",
        "link add wan type veth peer name wan netns rig",
        *(f"address add {address} dev lo" for address in (WEB, WEB6, OTHER, FAR)),
        *(f"address add {address}/24 dev wan" for address in (ROUTER, NEIGHBOUR)),
        f"address add {NEIGHBOUR6}/64 dev wan nodad",
        "link set wan up",
    ]
    inside = [
        *(f"address add {address}/24 dev wan" for address in (HOST_PRIVATE, HOST_PUBLIC)),
        f"address add {HOST_PUBLIC6}/64 dev wan nodad",
        "link set wan up",
        *(f"route add default via {router}" for router in (ROUTER, NEIGHBOUR6)),
        f"route add unreachable {FAR}",
        *(f"route add local {block} dev lo" for block in HOST_ROUTED),
    ]
    for network, commands in ((INTERNET, outside), (host, inside)):
        run(*network, "ip", "-batch", "-", input="\n".join(commands))
    # As Ubuntu has it. A new network namespace may inherit this.
    run(*host, "sh", "-c", "echo 2 >/proc/sys/net/ipv4/conf/all/rp_filter")


def serve_names(folder):
    records = [f"--host-record={name},{addresses}" for name, addresses in NAMES.items()]
    long = ",".join(["x" * 250] * 8)
    records += ["--txt-record=web.test,hello", f"--txt-record=long.test,{long}"]
    options = ["--no-daemon", "--conf-file", "--no-resolv", "--no-hosts", "--local=/#/"]
    start(folder / "dns.log", *INTERNET, "dnsmasq", *options, "--log-queries", *records)
    (folder / "resolv.conf").write_text(f"nameserver {ROUTER}\n")
    run("mount", "--bind", folder / "resolv.conf", "/etc/resolv.conf")


def serve_ssh(folder):
    for key in ("host_key", "site/key"):
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key)
    (folder / "site/key").chmod(0o644)
    os.makedirs("/run/sshd", exist_ok=True)
    settings = [f"AuthorizedKeysFile={folder}/site/key.pub", "StrictModes=no"]
    settings += [f"ForceCommand=git-upload-pack {folder}/site/repo.git"]
    options = ["-De", "-f", os.devnull, "-h", folder / "host_key", *(f"-o{it}" for it in settings)]
    start(folder / "ssh.log", *INTERNET, "/usr/sbin/sshd", *options)


def serve_proxy(folder):
    (folder / "hosts").write_text(f"{FAR} far.test\n")
    settings = ["Port 3128", "BasicAuth ann s3cret", "ConnectPort 443", "ConnectPort 22"]
    (folder / "proxy.conf").write_text("\n".join([*settings, ""]))
    commands = f"mount --bind {folder}/hosts /etc/hosts; exec tinyproxy -dc {folder}/proxy.conf"
    program = script(folder / "proxy", commands)
    start(folder / "proxy.log", *INTERNET, "unshare", "--mount", program)


def serve(scratch, host):
    """Starts it all, and tells the tests where the logs and the certificate are."""
    folder = scratch / "internet"
    (folder / "site").mkdir(parents=True)
    connect(host)
    sites.build(folder, [*NAMES, "far.test"])
    serve_names(folder)
    serve_ssh(folder)
    serve_proxy(folder)
    program = Path(__file__).with_name("internet_servers.py")
    start(folder / "servers.log", *INTERNET, sys.executable, program, folder)
    # What no sandbox may reach by default.
    site = ["-m", "http.server", "--bind", "::", "--directory", folder / "site", "8000"]
    start(folder / "host.log", *host, sys.executable, *site)
    for target in ("--noproxy * 127.0.0.1:8000", f"--proxy {PROXY} --noproxy x far.test"):
        wait_until([*host, "curl", "--fail", *target.split()], folder / "servers.log")
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]
    os.environ["SANDBOXER_TEST_INTERNET"] = str(folder)


class Host(Rig):
    """The command runs as root. It is told how to become the ordinary user."""

    packages = (*PACKAGES, *images.PACKAGES, "bubblewrap", "uidmap")

    def prepare(self):
        images.debian_image()

    def start(self, scratch):
        network = make_network()
        os.environ["SANDBOXER_TEST_AS_USER"] = json.dumps(add_user(scratch))
        os.environ["SANDBOXER_TEST_IMAGE_ARCHIVE"] = str(share(images.debian_image(), scratch))
        serve(scratch, network)
        return "", network


class WithPeers(Host):
    """For the benchmark."""

    packages = (*Host.packages, "passt", "slirp4netns")


class WithEngine:
    """The same beside an engine, as whichever user that is for."""

    def make_network(self, scratch):
        return make_network()

    def start(self, scratch):
        profile, wrapper = super().start(scratch)
        os.environ["SANDBOXER_TEST_AS_USER"] = json.dumps(wrapper)
        serve(scratch, self.network)
        return profile, self.network


class Docker(WithEngine, containers.Docker):
    packages = (*PACKAGES, *containers.Docker.packages)


class RootlessPodman(WithEngine, containers.RootlessPodman):
    packages = (*PACKAGES, *containers.RootlessPodman.packages)
