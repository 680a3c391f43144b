"""A real registry, on the loopback of a rig's network."""

from . import images, system

REGISTRY = "127.0.0.1:5000"
DEBIAN = f"{REGISTRY}/sandboxer-test/debian"


def start(scratch, network):
    config, log = scratch / "registry.yml", scratch / "registry.log"
    storage = f"{{filesystem: {{rootdirectory: {scratch}/registry}}}}"
    config.write_text(f"version: 0.1\nstorage: {storage}\nhttp: {{addr: '{REGISTRY}'}}\n")
    system.start(log, *network, "docker-registry", "serve", config)
    system.wait_until([*network, "curl", "--fail", "--noproxy", "*", f"{REGISTRY}/v2/"], log)


def push_debian(network):
    source, target = f"oci:{images.debian_layout()}:latest", f"docker://{DEBIAN}"
    system.run(*network, "skopeo", "copy", "--dest-tls-verify=false", source, target)
