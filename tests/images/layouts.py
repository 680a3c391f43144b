"""Small images, written as OCI layouts."""

import gzip
import hashlib
import io
import json
import platform
import subprocess
import tarfile
from pathlib import Path

import sandboxer

OCI = "application/vnd.oci.image"
ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]


def digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def entry(name, data=b"", kind=tarfile.REGTYPE, **fields):
    info = tarfile.TarInfo(name)
    info.type, info.size, info.mode = kind, len(data), 0o755
    for key, value in fields.items():
        setattr(info, key, value)
    return info, data


def layer(*entries):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for info, data in entries:
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def busybox():
    return entry("busybox", Path("/bin/busybox").read_bytes())


def with_greeting(text):
    return [layer(busybox()), layer(entry("greeting", text.encode()))]


class Layout:
    def __init__(self, path):
        self.path = path
        (path / "blobs/sha256").mkdir(parents=True)
        (path / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
        self.tagged = []

    def blob(self, media_type, data):
        data = data if isinstance(data, bytes) else json.dumps(data).encode()
        self.file(digest(data)).write_bytes(data)
        return {"mediaType": f"{OCI}.{media_type}", "digest": digest(data), "size": len(data)}

    def file(self, name):
        return self.path / "blobs/sha256" / name.removeprefix("sha256:")

    def image(self, layers, architecture=ARCHITECTURE, diff_ids=None):
        origin = {"os": "linux", "architecture": architecture}
        rootfs = {"type": "layers", "diff_ids": diff_ids or list(map(digest, layers))}
        config = self.blob("config.v1+json", {**origin, "config": {}, "rootfs": rootfs})
        blobs = [self.blob("layer.v1.tar+gzip", gzip.compress(it, 1, mtime=0)) for it in layers]
        kind = {"schemaVersion": 2, "mediaType": f"{OCI}.manifest.v1+json"}
        manifest = self.blob("manifest.v1+json", {**kind, "config": config, "layers": blobs})
        return {**manifest, "platform": origin}

    def index(self, *images):
        kind = {"schemaVersion": 2, "mediaType": f"{OCI}.index.v1+json"}
        return self.blob("index.v1+json", {**kind, "manifests": images})

    def tag(self, manifest, tag="latest"):
        self.tagged.append({**manifest, "annotations": {"org.opencontainers.image.ref.name": tag}})
        index = {"schemaVersion": 2, "manifests": self.tagged}
        (self.path / "index.json").write_text(json.dumps(index))
        return f"oci:{self.path}:{tag}"


def push(source, name, *options):
    command = ["skopeo", "copy", "--all", "--dest-tls-verify=false", *options]
    subprocess.run([*command, source, f"docker://{name}"], check=True, capture_output=True)
    return name


def sh(image, script, **overrides):
    with sandboxer.Sandbox.create(image=image, overrides=overrides) as sandbox:
        return sandbox.exec(["/busybox", "sh", "-c", script]).check().stdout_text


def greeting(image, **overrides):
    return sh(image, "cat /greeting", **overrides)
