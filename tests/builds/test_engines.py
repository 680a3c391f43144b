"""Builds for Podman and Docker, and our images in those."""

import json
import os
import subprocess

import pytest

pytestmark = [
    pytest.mark.usefixtures("peers"),
    pytest.mark.parametrize("engine", ["podman", "docker"]),
]

DOCKERFILE = """FROM {base} AS first
ARG WORD
RUN echo $WORD $(ls /sys/class/net) >/made
FROM {base}
COPY --from=first --chown=app:app /made /made
COPY . /all
USER app
CMD ["cat", "/made"]
"""


def run(*argv):
    return subprocess.run(argv, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_an_engine_loads_and_runs_what_was_built_with_none(builds, engine):
    builds.write(DOCKERFILE.format(base="BASE_IMAGE"))
    builds.made("-t", "localhost/ours", "--build-arg", "WORD=ours", "--network=none")
    builds.json("images", "export", "localhost/ours", builds.folder / "ours.tar")
    run(engine, "load", "--input", builds.folder / "ours.tar")
    start = [engine, "run", "--rm", "--network=none", "--pull=never", "localhost/ours"]
    assert run(*start) == "ours lo\n"
    assert run(*start, "stat", "-c", "%U", "/made") == "app\n"


@pytest.mark.parametrize(("network", "devices"), [("none", "lo"), ("internet", "eth0 lo")])
def test_a_sandbox_on_an_engine_is_built_on_its_images(builds, engine, network, devices):
    builds.become_root()
    run(engine, "pull", os.environ["SANDBOXER_TEST_BASE"])
    run(engine, "tag", os.environ["SANDBOXER_TEST_BASE"], "localhost/only-in-the-engine")
    files = {".env": "A=1", "ignored": "", ".dockerignore": "ignored"}
    builds.write(DOCKERFILE.format(base="localhost/only-in-the-engine"), **files)
    flags = ["--backend", engine, f"--set=build.network={network}", "--set=build.args.WORD=a=b"]
    said = builds.output("cat /made; whoami; ls -A /all", *flags)
    assert said == f"a=b {devices}\napp\n.dockerignore\nDockerfile\n"
    # Ours builds only where the engine's builder cannot hold the network.
    assert (builds.folder / "state/images/steps").exists() == (network == "internet")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("RUN exit 3", "exit 3"),
        ("ADD http://127.0.0.1:5000/v2/ /", "would give"),
        ("COPY --from=dir:/nonexistent / /", "cannot name a file"),
        ("ONBUILD COPY --from=dir:/nonexistent / /", "cannot name a file"),
        ("ARG A=dir:/nonexistent\nRUN --mount=from=$A,target=/a true", "must be plain text"),
    ],
)
def test_an_engines_build_fails_with_the_cause(builds, engine, line, cause):
    builds.become_root()
    builds.write(f"FROM BASE_IMAGE\n{line}\n")
    flags = ["--backend", engine, "--build", builds.context, "--set=build.network=none"]
    assert cause in json.loads(builds.run("create", *flags).stdout)["error"]["message"]
    assert list(builds.folder.glob("state/images/staging/*")) == []
