"""What the rig's internet offers: a page, a git repo, and one package for each package manager."""

import hashlib
import io
import json
import tarfile
import zipfile

from .system import run

PREPARE = """
    echo hello >site/page
    new_key="openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    $new_key -subj /CN=rig -addext keyUsage=keyCertSign -keyout ca-key.pem -out ca.pem
    $new_key -subj /CN=site -addext "subjectAltName=$0" -addext basicConstraints=CA:false \
        -CA ca.pem -CAkey ca-key.pem -keyout key.pem -out site.pem

    git init -q repo; echo cloned >repo/file; git -C repo add .
    git -C repo -c user.name=rig -c user.email=rig@rig.test commit -qm first
    git clone -q --bare repo site/repo.git; git -C site/repo.git update-server-info

    mkdir -p deb/DEBIAN deb/usr/share/demo site/apt; echo by apt >deb/usr/share/demo/file
    printf '%s\\n' 'Package: demo' 'Version: 1' 'Architecture: all' 'Maintainer: rig' \
        'Description: demo' >deb/DEBIAN/control
    dpkg-deb --build deb site/apt; cd site/apt; dpkg-scanpackages . >Packages
"""


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())


def tarball(files):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name, text in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(text)
            archive.addfile(info, io.BytesIO(text.encode()))
    return packed.getvalue()


def for_pip(site):
    (site / "simple/demo").mkdir(parents=True)
    with zipfile.ZipFile(site / "simple/demo/demo-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("demo.py", "print('by pip')\n")
        info = "demo-1.dist-info"
        wheel.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: demo\nVersion: 1\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")


def for_npm(site):
    package = {"name": "demo", "version": "1.0.0"}
    files = {"package/package.json": json.dumps(package), "package/file": "by npm\n"}
    write(site / "npm/demo.tgz", tarball(files))
    version = {**package, "dist": {"tarball": "https://web.test/npm/demo.tgz"}}
    versions = {"dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": version}}
    write(site / "npm/demo", {"name": "demo", **versions})


def for_cargo(site):
    manifest = '[package]\nname = "demo"\nversion = "1.0.0"\n'
    crate = tarball({"demo-1.0.0/Cargo.toml": manifest, "demo-1.0.0/src/lib.rs": "// by cargo\n"})
    write(site / "cargo/demo/1.0.0/download", crate)
    write(site / "cargo/config.json", {"dl": "https://web.test/cargo"})
    version = {"name": "demo", "vers": "1.0.0", "deps": [], "features": {}}
    write(site / "cargo/de/mo/demo", {**version, "cksum": hashlib.sha256(crate).hexdigest()})


def build(folder, names):
    """Fills `folder/site`, and leaves a certificate for `names` beside it."""
    run("sh", "-ec", PREPARE, ",".join(f"DNS:{name}" for name in names), cwd=folder)
    for add in (for_pip, for_npm, for_cargo):
        add(folder / "site")
