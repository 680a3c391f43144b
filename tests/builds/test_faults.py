"""A build, an `up` or a `down` is killed at a seeded moment, or runs out of room.

`SANDBOXER_TEST_KILLS=1000` makes a long run, which also tries more sizes, and a lack of inodes.
"""

import json
import os
import random
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
from faults import duration, eventually, processes, small_disk

KILLS = int(os.environ.get("SANDBOXER_TEST_KILLS", "2"))
IS_LONG = "SANDBOXER_TEST_KILLS" in os.environ
pytestmark = pytest.mark.timeout(120 + 5 * KILLS)

# Each RUN appends, so that one which was cut short or ran twice shows in the image.
DOCKERFILE = """\
FROM BASE_IMAGE AS first
COPY data /data
RUN for file in /data/*; do cat $file >>/joined || exit; usleep 2000; done
FROM BASE_IMAGE
COPY --from=first /joined /joined
RUN --mount=type=cache,target=/cache cp /joined /cache && cat /cache/joined >>/joined
"""
DATA = {f"data/{number}": f"{number}\n" * 5000 for number in range(10)}

COMPOSE = """
services:
  web:
    image: BASE_IMAGE
    command: httpd -f -h /data
    healthcheck: {test: wget -qO- localhost/0}
    volumes: [./data:/data, shared:/home/app]
  client:
    image: BASE_IMAGE
    depends_on: {web: {condition: service_healthy}}
    volumes: [shared:/shared]
volumes: {shared: }
"""
DOWN = ["down", "g"]
# More room than any of these needs, in the units of `small_disk`.
AMPLE = 2000


@pytest.fixture
def task(builds):
    """A Dockerfile and a compose file. `is_idle` says that no process of theirs runs."""
    builds.write(DOCKERFILE, **DATA, **{"compose.yaml": COMPOSE})
    # With an engine on its PATH, each `gc` would spend most of its time asking that.
    programs = builds.folder / "bin"
    programs.mkdir()
    for path in filter(None, map(shutil.which, ("newuidmap", "newgidmap", "touch"))):
        (programs / Path(path).name).symlink_to(path)
    builds.program[-3:-3] = ["env", f"PATH={programs}"]
    before = processes().keys()
    builds.is_idle = lambda: processes().keys() <= before
    return builds


def build_command(task):
    return ["images", "build", task.context, "-t", "localhost/built"]


def up_command(task):
    return ["up", "--name=g", "-f", task.context]


def check_image(task):
    done = task.run("run", "--image=localhost/built", "--pull=never", "--", "cat", "/joined")
    assert done.returncode == 0, done.stderr
    is_right = done.stdout == 2 * "".join(DATA.values())
    assert is_right, f"the file has {len(done.stdout)} bytes"


def check_group(task):
    assert task.sh("client", "wget -qO- web/9; mkdir /shared/new") == DATA["data/9"]
    assert task.sh("web", "ls /home/app") == "new\n"


def stored(task):
    """The sandboxes, the groups, and all that the image store has."""
    state = task.folder / "state"
    patterns = ["sandboxes/sbx-*", "groups/*", "images/*/*", "images/records/*/users/*"]
    return {str(path.relative_to(state)) for it in patterns for path in state.glob(it)}


def collect(task):
    """With no `--all`, since nothing that a fault leaves may count as unsaved work."""
    report = task.json("gc", "--older-than", "0s")
    assert report["failed"] == report["spared"] == []
    assert list(task.folder.glob("state/images/staging/*")) == []
    task.json("images", "prune")
    return stored(task)


def collect_with_image(task):
    task.json("images", "delete", "localhost/built")
    return collect(task)


def kills(task, command, length):
    """Yields each round's number and a function that starts and kills the command."""
    chance, landed, number = random.Random(1), 0, 0

    def run_and_kill():
        nonlocal landed
        # Each kill has its own part of the run, so that even a few are spread over it.
        delay = length * ((number * 0.618 + chance.random() / KILLS) % 1)
        print(f"round {number}: a kill after {delay:.4f} s")
        with subprocess.Popen([*task.program, *command], stdout=subprocess.DEVNULL) as child:
            time.sleep(delay)
            child.kill()
        assert child.returncode in (0, -signal.SIGKILL)
        landed += child.returncode != 0

    while landed < KILLS:
        number += 1
        assert number <= 10 * KILLS, "the kills come too late"
        yield number, run_and_kill


def test_a_killed_build_caches_no_half_made_step_and_leaves_nothing(task):
    build = build_command(task)
    task.json("images", "pull", os.environ["SANDBOXER_TEST_BASE"])
    length = duration(lambda: task.json(*build))
    clean = collect_with_image(task)

    for number, run_and_kill in kills(task, build, length):
        run_and_kill()
        eventually(task.is_idle)
        if any("localhost/built:latest" in it["names"] for it in task.json("images", "list")):
            check_image(task)
            task.json("images", "delete", "localhost/built")
        # The next build must work both over what was left, and after that was cleared away.
        if number % 2 == 0:
            assert collect(task) == clean
        task.json(*build)
        check_image(task)
        assert collect_with_image(task) == clean


def up_and_down(task):
    """Gives how long each takes, once the image is there."""
    task.json("images", "pull", os.environ["SANDBOXER_TEST_BASE"])
    return duration(lambda: task.json(*up_command(task))), duration(lambda: task.json(*DOWN))


def running(task):
    return sorted(it["service"] for it in task.json("list") if it["state"] == "ready")


def test_a_killed_up_leaves_the_group_whole_or_absent(task):
    up = up_command(task)
    length = up_and_down(task)[0]
    clean = collect(task)

    for number, run_and_kill in kills(task, up, length):
        run_and_kill()
        if number % 2 == 0:
            task.json("gc")
        # The kill may have come when the group was already up.
        error = json.loads(task.run(*up).stdout).get("error")
        assert not error or error["code"] == "already_exists", error
        assert running(task) == ["client", "web"]
        check_group(task)
        task.json(*DOWN)
        eventually(task.is_idle)
        assert task.leftovers() == []
        assert collect(task) == clean


def test_a_killed_down_is_finished_by_the_next(task):
    length = up_and_down(task)[1]
    clean = collect(task)

    for _, run_and_kill in kills(task, DOWN, length):
        task.json(*up_command(task))
        run_and_kill()
        again = task.run(*DOWN)
        if again.returncode:
            assert json.loads(again.stdout)["error"]["code"] == "sandbox_not_found"
        eventually(task.is_idle)
        assert collect(task) == clean


def test_gc_removes_an_images_link_to_a_sandbox_that_is_gone_and_no_other(task):
    task.json(*up_command(task))
    before = collect(task)
    link = next(task.folder.glob("state/images/records/*/users/*"))
    # What a destroy leaves if it is killed between removing a root's list and its links.
    link.with_name("root-0").symlink_to("nowhere")
    assert stored(task) > before

    assert collect(task) == before
    task.json(*DOWN)


@pytest.fixture(params=["size", "nr_inodes"] if IS_LONG else ["size"])
def set_room(request, task):
    """Puts the state directory on a small disk. Gives a function that says what is left of it."""
    owner = task.folder / "owner"
    subprocess.run([*task.program[:-3], "touch", owner], check=True)
    with small_disk(task.folder / "state", owner.stat().st_uid) as set_resource:
        yield lambda room: set_resource(request.param, room)
        set_resource(request.param, AMPLE)
        for status in task.json("list"):
            task.run("destroy", status["sandbox_id"])
    (task.folder / "state").rmdir()


def tries(task, set_room, command):
    """Runs the command with more and more room until it works, and yields after each failure."""
    chance, room = random.Random(1), 0
    while True:
        assert room < AMPLE
        set_room(room)
        done = task.run(*command)
        set_room(AMPLE)
        if done.returncode == 0:
            return
        error = json.loads(done.stdout)["error"]
        print(f"with room for {room}: {error}")
        # A step's own command may be what finds the disk full.
        is_step = error["code"] == "build_failed" and "No space left" in error["message"]
        assert error["code"] == "no_space" or is_step, error
        yield
        room += chance.randint(1, max(1, 200 // KILLS))


def test_a_build_on_a_full_disk_says_so_and_works_once_there_is_room(task, set_room):
    build = build_command(task)
    task.json(*build)
    clean = collect_with_image(task)

    failures = 0
    for _ in tries(task, set_room, build):
        failures += 1
        eventually(task.is_idle)
        assert stored(task) >= clean
        task.json(*build)
        check_image(task)
        assert collect_with_image(task) == clean
    assert failures
    check_image(task)


def test_on_a_full_disk_an_up_says_so_and_harms_no_other_group_and_a_down_works(task, set_room):
    task.json("up", "--name=other", "-f", task.context)
    task.json("exec", "other-client", "--json", "--", "sh", "-c", "echo kept >/shared/work")
    before, others = collect(task), processes().keys()

    failures = 0
    for _ in tries(task, set_room, up_command(task)):
        failures += 1
        eventually(lambda: processes().keys() <= others)
        assert collect(task) == before
    assert failures
    check_group(task)

    set_room(0)
    task.json(*DOWN)
    eventually(lambda: processes().keys() <= others)
    set_room(AMPLE)
    assert collect(task) == before
    assert task.run("exec", "other-web", "--", "cat", "/home/app/work").stdout == "kept\n"
