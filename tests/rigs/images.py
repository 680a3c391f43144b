"""Images, built from Debian's packages. No test names a public one."""

import hashlib
import io
import json
import tarfile
from pathlib import Path

from .system import cached, run

PACKAGES = ("mmdebstrap", "busybox-static", "debian-archive-keyring")

DEBIAN = "localhost/sandboxer-test/debian"
ONE_PROGRAM = "localhost/sandboxer-test/one-program"
AWKWARD = "localhost/sandboxer-test/awkward"

# What an image can do to get in the way.
AWKWARD_CONFIG = [
    'ENTRYPOINT ["/busybox", "false"]',
    'CMD ["unused"]',
    "ENV PATH=/opt/tools",
    "ENV FROM_IMAGE=yes",
    "USER 4321",
    "WORKDIR /elsewhere",
    "VOLUME /data",
]


# Engines copy and hash an image again and again.
UNUSED = ("doc", "locale", "man", "info")
SLIM = ["--variant=minbase", *(f"--dpkgopt=path-exclude=/usr/share/{it}/*" for it in UNUSED)]


def debian_tar():
    tools = "python3,git,bash,procps,adduser,ca-certificates,curl,python3-pip"
    return cached(
        "debian.tar",
        lambda path: run("mmdebstrap", *SLIM, f"--include={tools}", "bookworm", path),
    )


def as_image(layer, name, path, tag="latest", **config):
    """Writes what `load` takes. `import` would compress the layer, which is slow in a VM."""
    digest = hashlib.sha256(layer.read_bytes()).hexdigest()
    rootfs = {"type": "layers", "diff_ids": [f"sha256:{digest}"]}
    origin = {"architecture": "amd64", "os": "linux", "history": [{"created_by": "tests/rig"}]}
    documents = {
        "config.json": {**origin, "config": config, "rootfs": rootfs},
        "manifest.json": [
            {"Config": "config.json", "RepoTags": [f"{name}:{tag}"], "Layers": ["layer.tar"]}
        ],
    }
    with tarfile.open(path, "w") as archive:
        archive.add(layer, "layer.tar")
        for member, document in documents.items():
            text, info = json.dumps(document).encode(), tarfile.TarInfo(member)
            info.size = len(text)
            archive.addfile(info, io.BytesIO(text))


def debian_image():
    return cached("debian-image.tar", lambda path: as_image(debian_tar(), DEBIAN, path))


def one_program_tar():
    def build(path):
        with tarfile.open(path, "w") as archive:
            archive.add(Path("/bin/busybox").resolve(), "busybox")

    return cached("one-program.tar", build)


def load(engine):
    """Imports the images, with `engine` as the start of the command line."""
    with open(debian_image(), "rb") as file:
        run(*engine, "load", stdin=file, cwd="/")
    changes = [f"--change={change}" for change in AWKWARD_CONFIG]
    for archive, name, options in [
        (one_program_tar(), ONE_PROGRAM, []),
        (one_program_tar(), AWKWARD, changes),
    ]:
        with open(archive, "rb") as file:
            run(*engine, "import", *options, "-", name, stdin=file, cwd="/")
