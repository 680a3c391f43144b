"""Running programs, installing them, and waiting for them."""

import contextlib
import fcntl
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

CACHE = Path(__file__).resolve().parents[2] / "target" / "rig"


def say(message):
    print(f"rig: {message}", file=sys.stderr, flush=True)


def run(*argv, **options):
    """The stdout of a program that must succeed."""
    options.setdefault("stdin", None if "input" in options else subprocess.DEVNULL)
    done = subprocess.run(argv, capture_output=True, text=True, check=False, **options)
    if done.returncode:
        sys.exit(f"rig: {argv} exited with {done.returncode}\n{done.stdout}{done.stderr}")
    return done.stdout


def install(packages):
    """Installs those of Debian's packages that are missing."""
    query = ["dpkg-query", "--show", "--showformat=${Package} ${db:Status-Status}\n", *packages]
    # Twice, since one of them can displace another release of a second.
    for _ in range(2):
        known = subprocess.run(query, capture_output=True, text=True, check=False).stdout
        if missing := [name for name in packages if f"{name} installed" not in known.splitlines()]:
            say(f"installing {' '.join(missing)}")
            env = {**os.environ, "DEBIAN_FRONTEND": "noninteractive"}
            run("apt-get", "update", "-qq")
            run("apt-get", "install", "-y", "-qq", "--no-install-recommends", *missing, env=env)


def cached(name, build):
    """The path of a cached file or folder. `build` makes it at the path that it is given."""
    CACHE.mkdir(parents=True, exist_ok=True)
    path, partial = CACHE / name, CACHE / f"partial-{name}"
    with open(CACHE / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            say(f"building {name}")
            run("rm", "-rf", "--one-file-system", partial)
            build(partial)
            partial.rename(path)
    return path


def start(log, *argv, **options):
    """Starts a server. It ends with the rig's pid namespace."""
    with open(log, "w") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        return subprocess.Popen(argv, start_new_session=True, **streams, **options)


def wait_until(probe, log, seconds=60):
    """Waits until the program `probe` succeeds, and otherwise shows the server's log."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with contextlib.suppress(subprocess.SubprocessError):
            subprocess.run(probe, stdin=subprocess.DEVNULL, capture_output=True, check=True)
            return
        time.sleep(0.1)
    sys.exit(f"rig: {probe} never succeeded\n{Path(log).read_text(errors='replace')[-4000:]}")


def conda(name, *packages):
    """The cached folder of programs from conda-forge."""
    if not shutil.which("micromamba") and not (CACHE / name).exists():
        sys.exit(f"rig: {' '.join(packages)} come from conda-forge; install micromamba")
    create = ["micromamba", "create", "--yes", "--quiet", "--override-channels"]
    # A program looks for its libraries where it is told that it will be.
    create += ["--channel", "conda-forge", "--relocate-prefix", CACHE / name]
    return cached(name, lambda path: run(*create, "--prefix", path, *packages))


def unpacked(name, release, *packages):
    """The cached folder of the files of these packages, from another release of Debian."""

    def build(path):
        (path / "lists/partial").mkdir(parents=True)
        (path / "sources.list").write_text(f"deb http://deb.debian.org/debian {release} main\n")
        apt = ["apt-get", "-qq", "-oDir::Etc::SourceParts=-", f"-oDir::Cache={path}"]
        apt += [f"-oDir::Etc::SourceList={path}/sources.list", f"-oDir::State::Lists={path}/lists"]
        run(*apt, "update")
        run(*apt, "download", *(f"{package}/{release}" for package in packages), cwd=path)
        for package in path.glob("*.deb"):
            run("dpkg", "--extract", package, path)

    return cached(name, build)


def script(path, text):
    """Writes a shell script, and gives its path."""
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)
