"""Diffs and snapshots."""

import asyncio
import os
import pickle
import subprocess

import pytest
from conftest import eventually

from sandboxer import AsyncSandbox, Identity, Sandbox, errors
from sandboxer.records import Change


def test_a_diff_outlasts_its_sandbox_and_its_process(tmp_path):
    repo = tmp_path / "repo"
    repo.mkdir()
    (repo / "file").write_text("old\n")
    with Sandbox.create(repo=repo) as sandbox:
        assert not sandbox.diff()
        sandbox.write_file("file", "new\n")
        sandbox.write_file(b"\xff", b"\0")
        diff = pickle.loads(pickle.dumps(sandbox.diff()))
    assert diff.changes == [Change("file", "modified"), Change("\udcff", "added")]
    assert diff.to_dict()["changes"][0] == {"path": "file", "kind": "modified"}
    subprocess.run(["git", "apply", "--check"], input=diff.patch, cwd=repo, check=True)
    diff.apply(repo)
    assert sorted(os.listdir(bytes(repo))) == [b"file", b"\xff"]
    assert diff.apply().changes == []
    (repo / "file").write_text("mine\n")
    with pytest.raises(errors.ConflictError):
        diff.apply(repo)


def test_a_write_to_the_host_is_checked_and_can_be_undone(broker, tmp_path):
    repo = tmp_path / "repo"
    repo.mkdir()
    (repo / "file").write_text("old")
    (repo / ".gitignore").write_text("*.log")
    with Sandbox.create(repo=repo) as sandbox:
        sandbox.exec(["touch", "file", "out.log"])
        assert sandbox.diff().omitted == ["out.log"]
        planned = sandbox.diff(ignored=True).apply(dry_run=True)
        assert planned.changes == [Change("out.log", "added")]

        (repo / "file").write_text("mine")
        with pytest.raises(errors.ConflictError):
            sandbox.download(".", repo)
        sandbox.download(".", repo, overwrite=True)
    assert (repo / "file").read_text() == "old"
    assert len(broker.undo(repo).changes) == 2
    assert (repo / "file").read_text() == "mine"


def test_gc_spares_work_unless_told_not_to(sandbox, broker):
    sandbox.write_file("file", "work")
    sandbox.set_ttl(0.01)
    eventually(lambda: sandbox.status().state == "expired")
    [spared] = broker.gc(older_than=0).spared
    assert (spared.sandbox_id, spared.size) == (sandbox.id, 4)
    assert broker.gc(older_than=0, dry_run=True, all=True).removed == [sandbox.id]


def test_a_copy_names_the_credentials_that_it_withholds(tmp_path):
    (tmp_path / "repo").mkdir()
    (tmp_path / "repo/.env").write_text("KEY=secret")
    with Sandbox.create(repo=tmp_path / "repo") as sandbox:
        assert sandbox.status().withheld == [".env"]
        assert sandbox.upload(tmp_path / "repo", "again").withheld == [".env"]


def test_an_export_has_secrets_only_if_asked_to(broker, tmp_path):
    with Sandbox.create(overrides={"env": {"TOKEN": "secret"}}) as sandbox:
        snapshot = sandbox.snapshot()
    file = tmp_path / "file"
    assert broker.export_snapshot(snapshot, file).withheld == ["env.TOKEN"]
    assert b"secret" not in file.read_bytes()
    broker.export_snapshot(snapshot, file, with_secrets=True)
    assert b"secret" in file.read_bytes()


def test_a_rollback_that_times_out_has_changed_nothing(broker):
    async def main():
        async with AsyncSandbox.create() as sandbox:
            await sandbox.write_file("file", "old")
            snapshot, seen = await sandbox.snapshot(), set()
            for timeout in (0.0002 * 1.3**step for step in range(40)):
                await sandbox.write_file("file", "work")
                try:
                    await asyncio.wait_for(sandbox.rollback(snapshot), timeout)
                    expected = "old"
                except asyncio.TimeoutError:
                    expected = "work"
                logged = broker.audit(sandbox.id)[-1]
                assert await sandbox.read_text("file") == expected
                assert ((logged.op, logged.outcome) == ("rollback", "ok")) == (expected == "old")
                seen.add(expected)
            return seen

    assert asyncio.run(main()) == {"old", "work"}


def test_a_snapshot_is_taken_moved_and_restored(sandbox, broker, tmp_path):
    sandbox.write_file("file", "first")
    snapshot = sandbox.snapshot("start")
    assert (snapshot.label, snapshot.kind, snapshot.size) == ("start", "filesystem", 5)
    sandbox.write_file("file", "second")
    assert sandbox.diff(since=snapshot).changes == [Change("file", "modified")]
    with sandbox.fork(identity=Identity("other")) as fork:
        replaced = sandbox.rollback("start")
        assert pickle.loads(pickle.dumps(fork)).read_text("file") == "second"
    assert (fork.status().state, sandbox.read_text("file")) == ("destroyed", "first")

    broker.export_snapshot(snapshot, tmp_path / "file")
    broker.delete_snapshot("start")
    assert broker.import_snapshot(tmp_path / "file") == snapshot
    assert broker.snapshots() == [snapshot, replaced]
    with Sandbox.create(snapshot=snapshot) as restored:
        assert restored.read_text("file") == "first"
        assert broker.audit(restored.id)[0].snapshot == snapshot.snapshot_id
    with pytest.raises(ValueError, match="workspace"):
        sandbox.snapshot(kind="zip")
    with pytest.raises(TypeError, match="snapshot"):
        sandbox.rollback(1)


def test_the_same_from_asyncio():
    async def main():
        async with AsyncSandbox.create() as sandbox:
            snapshot = await sandbox.snapshot()
            await sandbox.write_file("file", "")
            async with sandbox.fork() as fork:
                await sandbox.rollback(snapshot)
                return bool(await fork.diff(snapshot)), bool(await sandbox.diff())

    assert asyncio.run(main()) == (True, False)
