"""What releases have stored. Each folder of tests/formats was written by one, and stays as it is.

Its state directory has a sandbox that has expired, one that was destroyed, and a snapshot. The
guest is left out, since each release brings its own. From version 2 on, the sandbox's change has
been applied, and there are two more state directories, each with its repo.
"""

import json
import os
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import pytest
import tomllib
from service import Service

import sandboxer

IDENTITY = sandboxer.Identity("agt", "formats", "session", "run")

pytestmark = pytest.mark.parametrize(
    "stored", sorted(Path(__file__).parents[1].glob("formats/*")), ids=lambda path: path.name
)


def unpack(file, folder):
    if not file.exists() and file.parent.name == "1":
        pytest.skip("version 1 had none of this")
    with tarfile.open(file) as archive:
        archive.extraction_filter = getattr(tarfile, "fully_trusted_filter", None)
        archive.extractall(folder)


@pytest.fixture
def state(stored, tmp_path, broker, monkeypatch):
    unpack(stored / "state.tar.gz", tmp_path)
    # It was stored on another machine, as a backup that is restored was.
    monkeypatch.setenv("SANDBOXER_FORMER_HOST", broker.list()[0].host or "")
    return broker


def is_the_snapshot(sandbox):
    script = 'cat kept link; ./tool; echo "$GREETING"'
    return sandbox.exec(["sh", "-c", script]).stdout_text == "first\nfirst\nran\nhello\n"


def test_records_and_the_audit_log_open(state):
    expired, destroyed = state.list()
    assert (expired.state, expired.identity, destroyed.state) == ("expired", IDENTITY, "destroyed")
    log = state.audit(expired.sandbox_id)
    ops = " ".join(entry.op for entry in log)
    assert ops.startswith("create") and "snapshot exec grant set_ttl" in ops
    assert {(entry.argv[0], entry.exit_code) for entry in log if entry.op == "exec"} == {("sh", 0)}
    assert len(state.gc(older_than=0, all=True).removed) == 2
    assert [snapshot.label for snapshot in state.snapshots()] == ["first"]


def test_the_work_is_still_there(state):
    sandbox = sandboxer.Sandbox.attach(state.list()[0].sandbox_id, identity=IDENTITY)
    for diff in (sandbox.diff(), sandbox.diff("first")):
        assert [(change.kind, change.path) for change in diff.changes] == [("modified", "kept")]
        assert b"-first\n+second\n" in diff.patch
    with sandboxer.Sandbox.create(snapshot="first", identity=IDENTITY) as restored:
        assert is_the_snapshot(restored)
        assert restored.exec(["seq", "500000"]).check().stdout.count(b"\n") == 500_000


# It stands in for the guest of the first release: it greets with that version, and obeys nothing.
OLD_GUEST = r"""
import socket
listener = socket.socket(socket.AF_UNIX)
listener.bind("guest.sock")
listener.listen()
print(flush=True)
callers = []
while True:
    callers.append(listener.accept()[0])
    callers[-1].sendall(b"\xffsandboxer\0\1")
"""


def test_a_sandbox_that_was_left_running_is_stopped_and_resumed(state, tmp_path):
    sandbox = sandboxer.Sandbox.attach(state.list()[0].sandbox_id, identity=IDENTITY)
    folder = tmp_path / "state/sandboxes" / sandbox.id
    argv = [sys.executable, "-c", OLD_GUEST]
    with subprocess.Popen(argv, cwd=folder, stdout=subprocess.PIPE) as guest:
        try:
            guest.stdout.readline()
            record = json.loads((folder / "record.json").read_text())
            record |= {"state": "ready", "ended_at": None, "expires_at": "2999-01-01T00:00:00Z"}
            record.pop("origin", None)
            record["handle"] = {
                "pid": guest.pid,
                "start_time": int(Path(f"/proc/{guest.pid}/stat").read_text().split()[21]),
                "boot_id": Path("/proc/sys/kernel/random/boot_id").read_text().strip(),
                "pid_namespace": os.stat("/proc/self/ns/pid").st_ino,
            }
            (folder / "record.json").write_text(json.dumps(record))
            with pytest.raises(sandboxer.SandboxerError, match="stop it and resume it"):
                sandbox.exec(["true"])
            assert sandbox.stop().state == "stopped"
            assert guest.poll() is not None
        finally:
            guest.kill()
    assert sandbox.resume().state == "ready"
    assert sandbox.exec(["cat", "kept"]).stdout_text == "second\n"
    assert [change.path for change in sandbox.diff().changes] == ["kept"]
    sandbox.destroy()


def test_gc_spares_the_work_unless_the_journal_says_that_it_was_applied(stored, state, tmp_path):
    # Unpacking has made these look newer than the apply.
    for file in tmp_path.glob("state/sandboxes/*/home/*"):
        file.unlink()
    spared = [it.sandbox_id for it in state.gc(older_than=0, dry_run=True).spared]
    assert spared == ([state.list()[0].sandbox_id] if stored.name == "1" else [])


def test_the_home_folder_is_still_there(stored, state, tmp_path):
    if stored.name == "1":
        pytest.skip("a snapshot of version 1 holds the workspace alone")
    other = tmp_path / "other"
    imported = sandboxer.Broker(state_dir=other).import_snapshot(stored / "first.snapshot")
    look = ["sh", "-c", "cd; test sparse -ef twin && stat -c '%s %b %a' sparse shut"]
    for snapshot, state_dir in (("first", None), (imported, other)):
        with sandboxer.Sandbox.create(
            snapshot=snapshot, identity=IDENTITY, state_dir=state_dir
        ) as restored:
            assert restored.exec(look).check().stdout == b"1048576 0 644\n0 0 0\n"


def test_a_token_still_opens_its_sandbox(stored, state, tmp_path):
    token = (stored / "token").read_text()
    path = f"/v1/sandboxes/{state.list()[0].sandbox_id}"
    service = Service(tmp_path, "--gc-older-than", "3650d")
    try:
        assert [service.call("GET", path, None, it)[0] for it in (token, token[1:])] == [200, 401]
    finally:
        service.stop()


def test_a_snapshots_file_is_imported(stored, broker):
    with sandboxer.Sandbox.create(snapshot=broker.import_snapshot(stored / "first.snapshot")) as it:
        assert is_the_snapshot(it)


def test_a_rollback_to_a_snapshot_with_no_base_loses_neither_sides_work(stored, broker, tmp_path):
    if stored.name != "1":
        pytest.skip("a snapshot of this version has a base")
    repo = tmp_path / "another"
    repo.mkdir()
    (repo / "mine").write_text("mine")
    (repo / "kept").write_text("mine")
    with sandboxer.Sandbox.create(repo=repo, identity=IDENTITY) as it:
        replaced = it.rollback(broker.import_snapshot(stored / "first.snapshot"))
        assert "mine" not in [change.path for change in it.diff().changes]
        with pytest.raises(sandboxer.errors.ConflictError, match="kept"):
            it.diff().apply()
        (repo / "kept").unlink()
        it.diff().apply()
        assert [(repo / name).read_text() for name in ("mine", "kept")] == ["mine", "first\n"]

        it.rollback(replaced)
        assert not it.diff().changes


def test_a_profile_is_read(stored):
    with sandboxer.Sandbox.create(stored / "profile.toml") as sandbox:
        assert sandbox.exec(["printenv", "GREETING"]).stdout_text == "hello\n"


def part_like(whole, part):
    """What `whole` has at the keys of `part`."""
    if isinstance(part, dict):
        return {key: part_like(whole[key], value) for key, value in part.items()}
    return whole


def test_each_key_of_a_profile_keeps_its_value(stored, broker):
    files = list(stored.glob("profiles/*.toml"))
    assert files or stored.name == "1"
    for file in files:
        written = tomllib.loads(file.read_text())
        assert part_like(broker.profile(file), written) == written


@pytest.fixture
def restore(stored, tmp_path, broker, monkeypatch):
    """Unpacks a state directory with one sandbox, and gives that."""

    def restore(name, identity=None):
        unpack(stored / name, tmp_path)
        # The repo is not where it was. A path is stored as text, or as a list of bytes.
        places = (tmp_path / "stored-at").read_text(), str(tmp_path)
        as_bytes = [",".join(map(str, place.encode())) for place in places]
        for file in tmp_path.glob("state/sandboxes/*/**/*.json"):
            file.write_text(file.read_text().replace(*places).replace(*as_bytes))
        (status,) = broker.list()
        monkeypatch.setenv("SANDBOXER_FORMER_HOST", status.host or "")
        return sandboxer.Sandbox.attach(status.sandbox_id, identity=identity)

    return restore


@pytest.fixture
def synced(restore):
    return restore("synced.tar.gz", IDENTITY)


def test_what_was_synced_is_still_part_of_the_base(synced):
    assert [change.path for change in synced.diff().changes] == ["work"]
    with sandboxer.Sandbox.create(snapshot="synced", identity=IDENTITY) as restored:
        restored.write_file("kept", "third\n")
        assert b"-synced\n+third\n" in restored.diff().patch


def test_the_snapshots_of_a_rollback_and_of_the_service_go_with_their_sandbox(synced, broker):
    kinds = [(it.label, it.automatic) for it in broker.snapshots()]
    assert kinds == [(None, False), (None, True), ("synced", False)]
    synced.destroy()
    assert [it.label for it in broker.snapshots()] == ["synced"]


def test_gc_spares_the_work_unless_the_journal_says_that_it_was_pulled(synced, broker, tmp_path):
    assert broker.gc(older_than=0, dry_run=True).removed == [synced.id]
    (entry,) = tmp_path.glob("state/journal/*.pull")
    entry.unlink()
    assert [it.sandbox_id for it in broker.gc(older_than=0, dry_run=True).spared] == [synced.id]


@pytest.mark.parametrize("days", [6, 8])
def test_what_an_undo_replaced_is_kept_for_a_week(synced, broker, tmp_path, days):
    (undone,) = tmp_path.glob("state/journal/*.undone")
    undone = undone.rename(undone.with_stem(str(time.time_ns() - days * 86_400 * 10**9)))
    broker.gc(older_than="3650d")
    kept = [file.read_text() for file in undone.rglob("*") if file.is_file()]
    assert kept == (["pulled\n"] if days < 7 else [])


def test_requests_that_the_log_missed_are_still_counted(synced, broker):
    def counts():
        return [entry.missed for entry in broker.audit(synced.id) if entry.op == "missed"]

    assert counts() == [3]
    synced.resume()
    assert counts() == [3]


def test_a_bound_repo_is_covered_again_and_released(restore, tmp_path):
    sandbox = restore("bound.tar.gz")
    sandbox.resume()
    script = "touch new; cat .env; echo changed >>.git/config"
    done = sandbox.exec(["sh", "-c", script])
    assert b"hidden" not in done.stdout and b"Read-only" in done.stderr
    assert (tmp_path / "root/new").exists()
    placeholders = [tmp_path / "root/.git" / name for name in ("commondir", "sandboxer-binds")]
    assert all(path.exists() for path in placeholders)
    sandbox.destroy()
    assert not any(path.exists() for path in placeholders)
