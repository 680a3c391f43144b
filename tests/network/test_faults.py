"""Kills at seeded moments, and a full disk. `SANDBOXER_TEST_KILLS=1000` makes a long run."""

import contextlib
import errno
import json
import os
import random
import signal
import subprocess
import time
from pathlib import Path

import pytest
from conftest import Sandbox
from faults import duration, eventually, processes

KILLS = int(os.environ.get("SANDBOXER_TEST_KILLS", "4"))
pytestmark = pytest.mark.timeout(120 + 5 * KILLS)

# Two public servers, and two private ports, of which no rule here allows the last.
TARGETS = ["44.128.0.10:7", "44.128.0.11:7", "10.77.0.1:7", "10.77.0.1:25"]
PUBLIC, (FIRST, SECOND, PRIVATE, _) = TARGETS[:2], TARGETS
NETWORKS = [
    ("none", []),
    ("allowlist", [FIRST]),
    ("allowlist", [SECOND, PRIVATE]),
    ("internet", []),
]


def allowed(mode, entries):
    return {"none": set(), "allowlist": {*entries}, "internet": {*PUBLIC, *entries}}[mode]


def claimed(status):
    return allowed(status["enforced"]["network"], status["enforced"].get("allow", []))


def reached(sandbox):
    outcomes = sandbox.reach(*TARGETS)
    return {target for target, outcome in zip(TARGETS, outcomes, strict=True) if outcome == "ok"}


def flags(mode, entries, option="--mode"):
    return [option, mode, *(f"--allow={entry}" for entry in entries)]


def close(sandbox):
    """Leaves the mode `none` with an empty list, since `--allow` only adds."""
    denied = [f"--deny={it}" for it in sandbox.call("get")["enforced"].get("allow", [])]
    sandbox.call("network", "--mode", "none", *denied)


def kill_gateway(sandbox_id):
    """Says whether the sandbox had one."""
    for pid, argv in processes().items():
        if argv[1:2] == ["gateway"] and argv[2].endswith(sandbox_id):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
                eventually(lambda pid=pid: not Path(f"/proc/{pid}").exists())
                return True
    return False


def start(cli, *args):
    return subprocess.Popen([*cli.program, *args], stdout=subprocess.PIPE, text=True, cwd="/")


@pytest.fixture
def own_cli(one_cli):
    """With an empty state directory. No process may be left in the end."""
    if "SANDBOXER_TEST_IMAGE_ARCHIVE" not in os.environ:
        pytest.skip("an engine has processes and a disk of its own")
    one_cli.program[-1] = one_cli.program[-1].with_name(os.urandom(4).hex())
    before = processes().keys()
    yield one_cli
    destroy_all(one_cli)
    eventually(lambda: processes().keys() <= before)


def statuses(cli):
    return [status for status in cli.json("list") if status["state"] != "destroyed"]


def destroy_all(cli):
    for status in statuses(cli):
        cli.json("destroy", status["sandbox_id"])
    cli.created.clear()


def check_recovery(sandbox, widest, noise):
    """The status never says less than is reached, and is exact once the network is set again."""
    assert reached(sandbox) <= claimed(sandbox.call("get")) <= widest
    if noise.random() < 0.5:
        sandbox.call("stop")
        sandbox.call("resume")
    else:
        sandbox.call("network")
    status = sandbox.call("get")
    assert reached(sandbox) == claimed(status) <= widest
    assert status["warnings"] == []
    return claimed(status)


@pytest.mark.parametrize("victim", ["caller", "gateway"])
def test_a_kill_in_a_create_opens_nothing_and_leaves_nothing(own_cli, victim):
    noise, landed = random.Random(1), 0
    # The first create also writes the guest's program.
    length = min(duration(lambda: own_cli.create("--network", "internet")) for _ in range(2))
    folders = own_cli.program[-1] / "sandboxes"
    while landed < KILLS:
        destroy_all(own_cli)
        network, earlier = noise.choice(NETWORKS[1:]), set(folders.glob("sbx-*"))
        with start(own_cli, "create", *own_cli.flags, *flags(*network, "--network")) as caller:
            time.sleep(noise.uniform(0, length))
            if victim == "caller":
                caller.kill()
                landed += caller.wait() == -signal.SIGKILL
            elif caller.poll() is None:
                landed += any(kill_gateway(it.name) for it in set(folders.glob("sbx-*")) - earlier)
            output, _ = caller.communicate()
        if caller.returncode > 0:
            assert "gateway" in json.loads(output)["error"]["message"]
        for status in statuses(own_cli):
            assert status["state"] == "ready" or caller.returncode, status
            if status["state"] == "ready":
                sandbox = Sandbox(own_cli, status["sandbox_id"])
                assert check_recovery(sandbox, allowed(*network), noise) == allowed(*network)
    destroy_all(own_cli)
    assert own_cli.json("gc", "--all", "--older-than", "0s")["failed"] == []
    assert list(folders.glob("sbx-*")) == []


@pytest.mark.parametrize("victim", ["caller", "gateway"])
def test_a_kill_in_a_change_opens_only_what_was_allowed_or_asked_for(own_cli, victim):
    noise, landed = random.Random(2), 0
    sandbox = own_cli.create()
    length = duration(lambda: sandbox.call("network", "--mode", "internet"))
    while landed < KILLS:
        last, asked = noise.sample(NETWORKS, 2)
        close(sandbox)
        # The change then has to start a gateway.
        if noise.random() < 0.5:
            kill_gateway(sandbox.id)
        sandbox.call("network", *flags(*last))
        denied = [f"--deny={entry}" for entry in last[1] if asked[0] != "internet"]
        kept = last[1] if asked[0] == "internet" else []
        wanted = allowed(asked[0], [*asked[1], *kept])
        with start(own_cli, "network", sandbox.id, *flags(*asked), *denied) as caller:
            time.sleep(noise.uniform(0, length))
            if victim == "caller":
                caller.kill()
                landed += caller.wait() == -signal.SIGKILL
            elif caller.poll() is None:
                landed += kill_gateway(sandbox.id)
            output, _ = caller.communicate()
        if caller.returncode > 0:
            assert "gateway" in json.loads(output)["error"]["message"]
        if victim == "gateway":
            assert reached(sandbox) == claimed(sandbox.call("get"))
        if caller.returncode == 0:
            assert check_recovery(sandbox, wanted, noise) == wanted
        else:
            check_recovery(sandbox, allowed(*last) | wanted, noise)


@pytest.fixture
def small_disk(own_cli):
    """The rig's mount namespace is its own, so no other process sees this."""
    disk = own_cli.program[-1]
    disk.mkdir()
    owner = subprocess.check_output([*own_cli.program[:-3], "id", "-u"], text=True).strip()
    options = f"size=64m,mode=700,uid={owner}"
    subprocess.run(["mount", "-t", "tmpfs", "-o", options, "small", disk], check=True)
    yield disk
    destroy_all(own_cli)
    subprocess.run(["umount", "--lazy", disk], check=True)
    disk.rmdir()


def fill(disk):
    assert disk.is_mount()
    with open(disk / "filler", "ab", buffering=0) as filler, pytest.raises(OSError) as full:
        while True:
            filler.write(bytes(1 << 20))
    assert full.value.errno == errno.ENOSPC


def test_on_a_full_disk_a_change_holds_or_fails_and_opens_nothing(own_cli, small_disk):
    sandbox = own_cli.create(allow=[FIRST])
    changes = [
        (["--allow", SECOND], {FIRST, SECOND}),
        (["--mode", "none"], set()),
        (["--mode", "internet"], {FIRST, SECOND}),
        (["--mode", "none"], set()),
    ]
    now, failures = {FIRST}, 0
    for has_gateway in True, False:
        for change, wanted in changes:
            # Again each time, since a change may give back the room that was kept in reserve.
            fill(small_disk)
            if not has_gateway:
                kill_gateway(sandbox.id)
                now = set()
            done = own_cli.run("network", sandbox.id, *change)
            if done.returncode:
                assert json.loads(done.stdout)["error"]["code"] == "no_space"
                failures += 1
            else:
                now = wanted
            assert reached(sandbox) == claimed(sandbox.call("get")) == now
    assert failures

    (small_disk / "filler").unlink()
    sandbox.call("network", "--mode", "internet")
    assert reached(sandbox) == {*PUBLIC}
    assert "egress" in {entry["op"] for entry in sandbox.call("audit")}
