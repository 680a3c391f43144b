"""Work that lasts for days: names, stop and resume, sync, merge and fetch."""

import asyncio
import os
import signal
import subprocess
from datetime import datetime, timedelta, timezone
from pathlib import Path

import pytest
from conftest import eventually

from sandboxer import AsyncSandbox, Identity, Sandbox, errors
from sandboxer.records import Change


@pytest.fixture
def repo(tmp_path):
    subprocess.run(["git", "init", "-qb", "main", tmp_path / "repo"], check=True)
    (tmp_path / "repo/file").write_text("1\n2\n3\n4\n5\n")
    return (tmp_path / "repo").resolve()


def test_a_name_works_wherever_an_id_does(broker, repo):
    with Sandbox.create(name="fix", repo=repo) as sandbox, sandbox.fork(name="try") as fork:
        assert Sandbox.attach("fix").id == sandbox.id
        status = broker.get("try")
        assert (status.name, status.repo, status.parent) == ("try", str(repo), sandbox.id)
        assert broker.stop("try").state == fork.status().state == "stopped"
        with pytest.raises(FileExistsError):
            Sandbox.create(name="fix")
        with pytest.raises(errors.SandboxNotFoundError):
            Sandbox.attach("fix", identity=Identity(project="other"))


def test_a_resume_keeps_the_files_and_tells_of_a_stop_that_was_not_clean(sandbox):
    sandbox.write_file("file", "kept")
    assert sandbox.stop().state == "stopped"
    status = sandbox.resume(ttl=timedelta(minutes=1))
    assert status.unclean_stop is None
    assert status.expires_at <= datetime.now(timezone.utc) + timedelta(minutes=1)

    os.kill(status.reachability.pid, signal.SIGKILL)
    eventually(lambda: sandbox.status().state == "stopped")
    assert sandbox.resume().unclean_stop == "guest_killed"
    assert sandbox.read_text("file") == "kept"


def test_both_sides_edits_are_merged_in_either_direction(repo):
    with Sandbox.create(repo=repo) as sandbox:
        sandbox.write_file("file", "one\n2\n3\n4\n5\n")
        (repo / "file").write_text("1\n2\n3\n4\nfive\n")
        with pytest.raises(errors.ConflictError):
            sandbox.sync()
        report = sandbox.sync(merge=True)
        assert (report.changes, report.merged) == ([Change("file", "modified")], ["file"])

        (repo / "file").write_text("1\n2\nthree\n4\nfive\n")
        assert sandbox.diff().apply(merge=True).merged == ["file"]
    assert (repo / "file").read_text() == "one\n2\nthree\n4\nfive\n"


def test_a_diff_takes_paths_of_any_kind_but_not_one_string(sandbox):
    sandbox.exec(["touch", "a", "b", b"\xff"])
    found = sandbox.diff(paths=[Path("a"), b"\xff"]).changes
    assert [change.path for change in found] == ["a", "\udcff"]
    with pytest.raises(TypeError, match="paths"):
        sandbox.diff(paths="ab")


def test_each_is_awaited_too(repo, tmp_path):
    subprocess.run(["git", "init", "-q", tmp_path / "other"], check=True)

    async def work():
        async with AsyncSandbox.create(name="fix", repo=repo) as sandbox:
            await sandbox.exec(["sh", "-c", "touch new; git add .; git commit -m inside"])
            await sandbox.stop()
            assert (await sandbox.fetch()).refs == ["refs/remotes/sandboxer/fix/main"]
            assert (await sandbox.fetch(tmp_path / "other")).folder.endswith("/other")
            assert not (repo / "new").exists()
            await sandbox.resume()
            (repo / "file").unlink()
            assert (await sandbox.sync()).changes == [Change("file", "deleted")]
            assert (await sandbox.rollback_to_start()).automatic
            assert [entry.name for entry in await sandbox.list_dir()] == [".git"]

    asyncio.run(work())
