"""Builds and groups from Python, and as they are stored."""

import asyncio
import subprocess
from pathlib import Path

import pytest

from sandboxer import AsyncGroup, Broker, Group, Identity, Sandbox, SandboxerWarning, errors

COMPOSE = """
services:
  web: {image: BASE_IMAGE, command: httpd -f -h /etc, healthcheck: {test: wget -qO- web/group}}
  default: {build: ., environment: [GIVEN]}
"""
FETCH = ["wget", "-qO-", "web/group"]


@pytest.fixture(autouse=True)
def state_dir(monkeypatch, tmp_path):
    monkeypatch.setenv("SANDBOXER_STATE_DIR", str(tmp_path / "state"))
    return tmp_path / "state"


def test_an_image_is_built_by_itself_or_for_a_create(builds):
    builds.write("FROM BASE_IMAGE\nARG A=default\nRUN echo $A >/a && test $A != wrong")
    name = "localhost/built:1"
    assert Broker().build_image(builds.context, args={"A": "given"}, name=name).names == [name]
    for source, text in ({"image": name}, "given\n"), ({"build": builds.context}, "default\n"):
        with Sandbox.create(**source) as sandbox:
            assert sandbox.read_text("/a") == text
    with pytest.raises(errors.BuildFailedError, match="line 3"):
        Broker().build_image(builds.context, args={"A": "wrong"})


def test_a_group_is_a_mapping_of_sandboxes(builds):
    builds.write("FROM BASE_IMAGE", **{"compose.yaml": COMPOSE})
    ours = Identity(actor="ada", project="p")
    with Group.up(builds.context, env={"GIVEN": "1"}, identity=ours) as group:
        assert list(group) == [it.service for it in group.status().services] == ["web", "default"]
        assert "staff" in group["default"].exec(FETCH).stdout_text
        with Group.attach(group.id, identity=ours) as again:
            assert again["default"].exec(["sh", "-c", "echo $GIVEN"]).stdout == b"1\n"
        with pytest.raises(errors.IdentityMismatchError):
            Group.attach(group.id)["web"].exec(["true"])
        assert {it.state for it in Broker().list()} == {"ready"}
    assert {it.state for it in Broker().list()} == {"destroyed"}
    group.down()


def test_a_group_is_awaited_and_a_cancel_undoes_it(builds, state_dir):
    builds.write("FROM BASE_IMAGE", **{"compose.yaml": COMPOSE})
    builds.add(
        ports="services: {web: {ports: ['80']}}",
        never="services: {web: {healthcheck: {test: 'false'}}}",
    )

    async def main():
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(AsyncGroup.up([builds.context, builds.context / "never"]), 1.5)
        assert Broker().list() == list(state_dir.glob("groups/*")) == []
        with pytest.warns(SandboxerWarning, match="not published"):
            async with AsyncGroup.up([builds.context, builds.context / "ports"]) as group:
                assert (await group["default"].exec(FETCH)).ok

    asyncio.run(main())


@pytest.mark.usefixtures("program")
def test_a_stored_group_and_a_stored_step_of_each_version_open(tmp_path, state_dir, monkeypatch):
    samples = sorted(Path(__file__).parents[1].glob("formats/*/group.tar.gz"))
    assert samples
    monkeypatch.setenv("SANDBOXER_FORMER_HOST", "sample")
    for sample in samples:
        unpack = ["tar", "-xf", sample, "--xattrs", "--numeric-owner", "-C", tmp_path]
        subprocess.run(unpack, check=True)
        built = Broker().build_image(tmp_path / "context", network="none")
        group = Group.attach("stored")
        assert group["a"].status().enforced.image == built.digest
        for sandbox in group.values():
            sandbox.resume()
        assert group["b"].read_text("/shared/work") == "kept"
        assert "10.89.0.2 a" in group["b"].read_text("/etc/hosts")
        group.down()
        assert list(state_dir.glob("groups/*")) == []


def test_a_stored_cache_mount_of_each_version_is_found(builds, tmp_path, state_dir):
    samples = sorted(Path(__file__).parents[1].glob("formats/*/cache.tar.gz"))
    assert samples
    builds.write("FROM BASE_IMAGE\nRUN --mount=type=cache,id=stored,target=/c cp /c/work /")
    state_dir.mkdir(mode=0o700)
    for sample in samples:
        unpack = ["tar", "-xf", sample, "--xattrs", "--numeric-owner", "-C", tmp_path]
        subprocess.run(unpack, check=True)
        with Sandbox.create(build=builds.context) as sandbox:
            assert sandbox.read_text("/work") == "kept\n"
        Broker().prune_images()
        assert list(state_dir.glob("images/caches/*")) == []
