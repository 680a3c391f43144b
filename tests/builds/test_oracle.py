"""Each Dockerfile gives the files, owners, modes and settings that Buildah makes of it."""

import gzip
import hashlib
import io
import json
import posixpath
import subprocess
import tarfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.usefixtures("peers")

CASES = dict(
    case.split("\n", 1)
    for case in f"\n{Path(__file__).with_name('dockerfiles.txt').read_text()}".split("\n=== ")[1:]
)
CONTEXT = {
    "task.txt": "the task\n",
    "with space.txt": "spaced\n",
    "run.sh": "#!/bin/sh\necho ran\n",
    "src/main.py": "print(1)\n",
    "src/pkg/__init__.py": "",
    "src/pkg/cached.pyc": "",
    "logs/old.log": "",
    "logs/keep.log": "",
    "logs/deep/other.log": "",
    ".dockerignore": "**/*.pyc\nlogs/*.log\n!logs/keep.log\n",
}
SETTINGS = (
    *("User", "Env", "Entrypoint", "Cmd", "WorkingDir", "Labels", "ExposedPorts", "Volumes"),
    *("StopSignal", "Healthcheck", "Shell", "OnBuild"),
)


def fill(context):
    (context / "run.sh").chmod(0o755)
    (context / "src/pkg").chmod(0o775)
    (context / "links").mkdir()
    for name, target in {"relative": "../task.txt", "absolute": "/etc/passwd"}.items():
        (context / "links" / name).symlink_to(target)
    (context / "task.txt.gz").write_bytes(gzip.compress(b"no tar" * 200))
    for suffix in "", ".gz", ".bz2", ".xz":
        with tarfile.open(context / f"data.tar{suffix}", f"w:{suffix[1:]}") as archive:
            folder, file, link = map(tarfile.TarInfo, ["top", "top/file", "top/again"])
            folder.type, folder.mode = tarfile.DIRTYPE, 0o750
            file.size, file.uid, file.gid = 4, 11, 12
            link.type, link.linkname, link.uid, link.gid = tarfile.LNKTYPE, file.name, 11, 12
            for info in folder, file, link:
                archive.addfile(info, io.BytesIO(b"data"))


def apply(files, layer):
    def remove(prefix, suffix):
        for path in [path for path in files if f"{path}{suffix}".startswith(f"{prefix}/")]:
            del files[path]

    members = {posixpath.normpath(f"/{it.name.lstrip('/')}"): it for it in layer}
    for folder, name in map(posixpath.split, members):
        if name == ".wh..wh..opq":
            remove(folder, "")
        elif name.startswith(".wh."):
            remove(posixpath.join(folder, name[4:]), "/")
    for path, it in members.items():
        if it.islnk():
            files[path] = files[posixpath.normpath(f"/{it.linkname.lstrip('/')}")]
        elif path != "/" and "/.wh." not in path:
            data = layer.extractfile(it).read() if it.isreg() else it.linkname.encode()
            content = data if len(data) < 200 else hashlib.sha256(data).hexdigest()
            mode = oct(0 if it.issym() else it.mode & 0o7777)
            files[path] = (it.type, mode, it.uid, it.gid, content)


def read(path):
    """The files and the settings of the image in a file from `docker save`."""
    files = {}
    with tarfile.open(path) as archive:
        [manifest] = json.load(archive.extractfile("manifest.json"))
        config = json.load(archive.extractfile(manifest["Config"]))
        for name in manifest["Layers"]:
            with tarfile.open(fileobj=archive.extractfile(name)) as layer:
                apply(files, layer)
    settings = {key: config["config"][key] for key in SETTINGS if config["config"].get(key)}
    settings.setdefault("WorkingDir", "/")
    return files, {**settings, "Env": sorted(settings["Env"]), "author": config.get("author")}


@pytest.mark.parametrize("case", CASES)
def test_the_image_is_buildahs(builds, case):
    builds.write(f"{CASES[case]}\n", **CONTEXT)
    fill(builds.context)
    flags = ["--build-arg", "GIVEN=given", "-t", "localhost/built"]
    ours, theirs = builds.folder / "ours.tar", builds.folder / "theirs.tar"
    builds.made(*flags)
    builds.json("images", "export", "localhost/built", ours)

    build = ["build", "-q", "--format=docker", "--identity-label=false", *flags, builds.context]
    for command in build, ["push", "-q", "localhost/built", f"docker-archive:{theirs}"]:
        subprocess.run(["buildah", *command], check=True)
    (files, settings), (their_files, their_settings) = read(ours), read(theirs)
    assert sorted(files.items() - their_files.items()) == sorted(
        their_files.items() - files.items()
    )
    assert settings == their_settings
