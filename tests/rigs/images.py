"""Images, built from Debian's packages. No test names a public one."""

import contextlib
import hashlib
import io
import json
import os
import tarfile
import tempfile
from pathlib import Path

from .system import cached, run

PACKAGES = ("mmdebstrap", "busybox-static", "debian-archive-keyring")

DEBIAN = "localhost/sandboxer-test/debian"
ONE_PROGRAM = "localhost/sandboxer-test/one-program"
AWKWARD = "localhost/sandboxer-test/awkward"
TASK = "localhost/sandboxer-test/task"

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
# The same, as an image's configuration holds it.
AWKWARD_FIELDS = {
    "Entrypoint": ["/busybox", "false"],
    "Cmd": ["unused"],
    "Env": ["PATH=/opt/tools", "FROM_IMAGE=yes"],
    "User": "4321",
    "WorkingDir": "/elsewhere",
    "Volumes": {"/data": {}},
}

# Each of these folders is a layer of the image in a registry. The rest is its first layer.
LAYER_FOLDERS = ("./usr/lib/python3", "./usr/lib/git-core", "./usr/share")

# What the tests of root inside install.
SERVERS = (
    *("postgresql", "nginx-light", "openssh-server", "openssh-client"),
    *("sudo", "libcap2-bin", "iputils-ping"),
)

TOOLS = "python3,git,bash,procps,adduser,ca-certificates,curl,python3-pip"

# Engines copy and hash an image again and again.
UNUSED = ("doc", "locale", "man", "info")
SLIM = ["--variant=minbase", *(f"--dpkgopt=path-exclude=/usr/share/{it}/*" for it in UNUSED)]


def debian_tar():
    return cached(
        "debian.tar",
        lambda path: run("mmdebstrap", *SLIM, f"--include={TOOLS}", "bookworm", path),
    )


def as_image(layer, name, path, tag="latest", **config):
    """Writes what `load` takes. `import` would compress the layer, which is slow in a VM."""
    as_layered_image([layer], name, path, tag, **config)


def as_layered_image(layers, name, path, tag="latest", **config):
    digests = [f"sha256:{hashlib.sha256(layer.read_bytes()).hexdigest()}" for layer in layers]
    members = [f"layer-{number}.tar" for number in range(len(layers))]
    rootfs = {"type": "layers", "diff_ids": digests}
    history = [{"created_by": "tests/rig"} for _ in layers]
    origin = {"architecture": "amd64", "os": "linux", "history": history}
    documents = {
        "config.json": {**origin, "config": config, "rootfs": rootfs},
        "manifest.json": [
            {"Config": "config.json", "RepoTags": [f"{name}:{tag}"], "Layers": members}
        ],
    }
    with tarfile.open(path, "w") as archive:
        for layer, member in zip(layers, members, strict=True):
            archive.add(layer, member)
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


def one_program_image():
    return cached(
        "one-program-image.tar", lambda path: as_image(one_program_tar(), ONE_PROGRAM, path)
    )


def awkward_image():
    return cached(
        "awkward-image.tar",
        lambda path: as_image(one_program_tar(), AWKWARD, path, **AWKWARD_FIELDS),
    )


def task_image(tag="latest"):
    """As a benchmark's image is: with the task's files in its WORKDIR, and a command."""

    def build(path):
        with tempfile.TemporaryDirectory() as scratch:
            root, layer = Path(scratch, "root"), Path(scratch, "layer.tar")
            for folder in ("bin", "app/sub", "tmp"):
                (root / folder).mkdir(parents=True)
            run("cp", "/bin/busybox", root / "bin")
            for name in run("/bin/busybox", "--list").split():
                if name != "busybox":
                    (root / "bin" / name).symlink_to("busybox")
            for name in ("task", "sub/data"):
                (root / "app" / name).write_text("of the image\n")
            os.chown(root / "app/sub/data", 123, 456)
            run("tar", "--numeric-owner", "-cf", layer, "-C", root, ".")
            command = {"Entrypoint": ["sh", "-c"], "Cmd": ["pwd >>/started; exec sleep 600"]}
            as_image(layer, TASK, path, tag, WorkingDir="/app", **command)

    return cached(f"task-image-{tag}.tar", build)


def split_into_layers(root, folder):
    """Divides the tar `root` by LAYER_FOLDERS, and gives the parts, bottom first."""
    paths = [folder / f"{number}.tar" for number in range(len(LAYER_FOLDERS) + 1)]
    with tarfile.open(root) as source, contextlib.ExitStack() as stack:
        layers = [stack.enter_context(tarfile.open(path, "w")) for path in paths]
        tops = dict(zip(LAYER_FOLDERS, layers[1:], strict=True))
        for member in source:
            # A hard link must be in the layer of its target.
            name = member.linkname if member.islnk() else member.name
            layer = next((tops[top] for top in tops if name.startswith(top)), layers[0])
            layer.addfile(member, source.extractfile(member) if member.isreg() else None)
    return paths


def debian_layout():
    """The Debian image as an OCI layout, in several layers that are compressed with gzip."""

    def build(path):
        with tempfile.TemporaryDirectory() as scratch:
            archive = Path(scratch, "image.tar")
            as_layered_image(split_into_layers(debian_tar(), Path(scratch)), DEBIAN, archive)
            run("skopeo", "copy", f"docker-archive:{archive}", f"oci:{path}:latest")

    return cached("debian-layout", build)


def server_packages():
    return packages("server-packages", *SERVERS)


def packages(name, *wanted):
    """A flat apt repository of these, and of all that they need beyond the Debian image."""

    def build(path):
        path.mkdir()
        with tempfile.TemporaryDirectory() as root:
            # The image's own apt knows best what the image lacks.
            run("tar", "-xf", debian_tar(), "-C", root)
            Path(root, "etc/resolv.conf").write_text(Path("/etc/resolv.conf").read_text())
            Path(root, "etc/hosts").write_text(Path("/etc/hosts").read_text())
            apt = ["chroot", root, "apt-get", "-qq", "-o", "APT::Sandbox::User=root"]
            run(*apt, "update")
            run(*apt, "install", "--download-only", "--no-install-recommends", *wanted)
            for package in Path(root, "var/cache/apt/archives").glob("*.deb"):
                (path / package.name).write_bytes(package.read_bytes())
        (path / "Packages").write_text(run("dpkg-scanpackages", ".", cwd=path))

    return cached(name, build)


def load(engine):
    """Imports the images, with `engine` as the start of the command line."""
    for archive in (debian_image(), task_image()):
        with open(archive, "rb") as file:
            run(*engine, "load", stdin=file, cwd="/")
    changes = [f"--change={change}" for change in AWKWARD_CONFIG]
    for archive, name, options in [
        (one_program_tar(), ONE_PROGRAM, []),
        (one_program_tar(), AWKWARD, changes),
    ]:
        with open(archive, "rb") as file:
            run(*engine, "import", *options, "-", name, stdin=file, cwd="/")
