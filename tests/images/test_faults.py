"""A pull or an import is killed at a seeded moment, or runs out of room.

`SANDBOXER_TEST_KILLS=1000` makes a long run.
"""

import os
import random
import subprocess
import sys
import time
from pathlib import Path

import pytest
from faults import small_disk
from layouts import Layout, entry, layer, push
from servers import REGISTRY, certificate

import sandboxer
from sandboxer import errors

CLI = Path(sys.executable).with_name("sandboxer")
KILLS = int(os.environ.get("SANDBOXER_TEST_KILLS", "6"))


@pytest.fixture(autouse=True)
def one_authority(tmp_path, monkeypatch):
    """Reading the host's certificates would take most of the time of each pull."""
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate(tmp_path)[1]))
    monkeypatch.delenv("SSL_CERT_DIR", raising=False)


class Image:
    """Three layers, each of which changes those below."""

    def __init__(self, folder, files, attribute="x"):
        chance = random.Random(1)
        first = {f"data/{number}": chance.randbytes(20_000) for number in range(files)}
        second = {name: chance.randbytes(20_000) for name in list(first)[::2]}
        attributes = {"SCHILY.xattr.user.key": attribute}
        layers = [
            layer(*(entry(*it) for it in first.items())),
            layer(*(entry(*it) for it in second.items())),
            layer(entry("data/.wh.1"), entry("data/last", b"last", pax_headers=attributes)),
        ]
        self.files = {**first, **second, "data/last": b"last"}
        del self.files["data/1"]
        layout = Layout(folder)
        self.source = layout.tag(layout.image(layers))

    def check(self, state, name):
        settings = {"state_dir": state, "overrides": {"pull": "never"}}
        with sandboxer.Sandbox.create(image=name, **settings) as sandbox:
            paths = [f"data/{it.name}" for it in sandbox.list_dir("/data")]
            assert {path: sandbox.read_file(f"/{path}") for path in paths} == self.files


def stored(state):
    return list(state.glob("images/*/*"))


def staged(state):
    return list(state.glob("images/staging/*"))


def start(arguments, state):
    """Starts the command, and gives it once it has reached the store."""
    command = [CLI, "images", *arguments]
    env = {**os.environ, "SANDBOXER_STATE_DIR": str(state)}
    child = subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL)
    while child.poll() is None and not staged(state):
        time.sleep(0.001)
    return child


def length_of(arguments, state):
    """The seconds for which the command has something in staging."""
    with start(arguments, state) as child:
        started = time.monotonic()
        while child.poll() is None and staged(state):
            time.sleep(0.001)
        length = time.monotonic() - started
    assert child.returncode == 0
    return length


@pytest.mark.parametrize("verb", ["pull", "import"])
def test_a_kill_at_any_moment_leaves_the_image_whole_or_absent(tmp_path, verb):
    image = Image(tmp_path / "layout", files=20)
    name = f"{REGISTRY}/killed:latest"
    if verb == "pull":
        arguments = ["pull", push(image.source, name)]
    else:
        archive = tmp_path / "archive"
        subprocess.run(["skopeo", "copy", "-q", image.source, f"oci-archive:{archive}"], check=True)
        arguments = ["import", archive, "--name", name]
    state = tmp_path / "state"
    broker = sandboxer.Broker(state)

    def clear():
        broker.delete_image(name)
        broker.prune_images()
        assert stored(state) == []

    # The first also prepares the state directory, and so takes longer.
    for _ in range(2):
        length = length_of(arguments, state)
        clear()

    chance, landed, number = random.Random(1), 0, 0
    while landed < KILLS:
        number += 1
        assert number <= 10 * KILLS, "the kills come too late"
        delay = length * chance.random()
        print(f"round {number}: a kill after {delay:.4f} s")
        with start(arguments, state) as child:
            time.sleep(delay)
            child.kill()
        landed += bool(staged(state))

        for listed in broker.images():
            image.check(state, listed.digest)
        # The next try must work both over what was left, and after that was cleared away.
        if number % 8 == 2:
            broker.gc()
            assert (staged(state) if broker.images() else stored(state)) == []
        if verb == "pull":
            broker.pull_image(name)
        else:
            broker.import_image(archive, name=name)
        image.check(state, name)
        clear()


@pytest.mark.parametrize("resource", ["size", "nr_inodes"])
def test_a_pull_onto_a_full_disk_says_so_and_works_once_there_is_room(tmp_path, resource):
    # A tmpfs counts an attribute against its inodes.
    image = Image(tmp_path / "layout", files=4, attribute="x" * 20_000)
    name = push(image.source, f"{REGISTRY}/full")
    state = tmp_path / "small"
    with small_disk(state) as set_room:
        broker = sandboxer.Broker(state)
        # This puts the guest there, which would take up most of the tries.
        broker.delete_image(broker.pull_image(name).digest)
        # Each try has a little more room, and so runs out at a later step.
        for room in range(100):
            set_room(resource, room)
            try:
                broker.pull_image(name)
                break
            except errors.NoSpaceError as error:
                assert "no space left" in str(error)
            # If only its name found no room, the image is there whole.
            assert [image for image in broker.images() if image.names] == staged(state) == []
            set_room(resource, 100)
            broker.prune_images()
            assert stored(state) == []
        assert room > 10
        set_room(resource, 500)
        assert broker.images()[0].omits == []
        image.check(state, name)
        assert '"works":true' in (state / "images/overlay.json").read_text()


def test_a_prune_makes_room_on_a_full_disk(tmp_path):
    state = tmp_path / "small"
    with small_disk(state) as set_room:
        broker = sandboxer.Broker(state)
        image = broker.import_image(Image(tmp_path / "layout", files=4).source)
        set_room("nr_inodes", 0)
        assert broker.prune_images() == [image]
        assert stored(state) == []
