"""`AsyncSandbox` shares a loop with other work, and cancels cleanly."""

import asyncio
import os
import time

import pytest

from sandboxer import AsyncBroker, AsyncSandbox, errors


def test_every_method_is_awaited(tmp_path, broker):
    async def main():
        async with AsyncSandbox.create() as sandbox:
            await sandbox.write_file("a", "text")
            await sandbox.download("a", tmp_path / "a")
            await sandbox.upload(tmp_path / "a", "b")
            await sandbox.remove("a")
            assert await sandbox.list_dir() == [await sandbox.stat("b")]
            assert (await sandbox.read_file("b"), await sandbox.read_text("b")) == (b"text", "text")
            async with await AsyncSandbox.attach(sandbox.id) as attached:
                assert (await attached.exec(["cat", "b", "-"], stdin="!")).stdout == b"text!"
            assert await sandbox.set_ttl(60) == await sandbox.status()
            with pytest.raises(FileNotFoundError):
                await sandbox.stat("a")

    asyncio.run(main())
    assert [status.state for status in broker.list()] == ["destroyed"]


def test_a_handle_outlives_its_loop():
    sandbox = asyncio.run(AsyncSandbox.create())
    assert asyncio.run(sandbox.exec(["true"])).ok


def test_many_sandboxes_run_at_once_and_leak_no_descriptor():
    async def work(number, everyone):
        async with await asyncio.create_task(AsyncSandbox.create()) as sandbox:
            # No command ends before all have started.
            async def meet(_):
                everyone.add(number)
                while len(everyone) < 20:
                    await asyncio.sleep(0.01)
                await sandbox.write_file("go", str(number))

            script = "echo >&2; until cat go 2>/dev/null; do sleep 0.05; done"
            return int((await sandbox.exec(["sh", "-c", script], on_stderr=meet)).stdout)

    async def main():
        everyone = set()
        assert await asyncio.gather(*(work(n, everyone) for n in range(20))) == list(range(20))
        await asyncio.sleep(0.2)
        return len(os.listdir("/proc/self/fd"))

    assert asyncio.run(main()) == asyncio.run(main())


def test_cancelling_a_task_kills_its_exec(sleeper, broker):
    async def main():
        async with AsyncSandbox.create() as sandbox:
            task = asyncio.create_task(sandbox.exec(sleeper.family))
            await asyncio.to_thread(sleeper.starts)
            with pytest.raises(errors.BusyError):
                await sandbox.exec(["true"])
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            assert not sleeper.is_running()
            assert broker.audit(sandbox.id)[1].outcome == "cancelled"
            assert (await sandbox.exec(["true"])).ok

    asyncio.run(main())


@pytest.mark.parametrize("blocked", [False, True])
def test_cancelling_a_create_undoes_it(broker, blocked):
    async def main():
        for delay in (0, 0.001, 0.002, 0.005, 0.02, 0.1):
            task = asyncio.create_task(AsyncSandbox.create(detach=True))
            await asyncio.sleep(0)
            if blocked:
                # The sandbox may be ready by now, without the task having heard of it.
                time.sleep(delay)
            else:
                await asyncio.sleep(delay)
            if task.cancel():
                with pytest.raises(asyncio.CancelledError):
                    await task
            else:
                await task.result().destroy()
            assert {status.state for status in broker.list()} <= {"destroyed"}

    asyncio.run(main())


async def test_a_server_awaits_the_broker_a_diff_a_process_and_a_shell(tmp_path):
    (repo := tmp_path / "repo").mkdir()
    async with AsyncSandbox.create(repo=repo) as sandbox:
        assert [it.sandbox_id for it in await AsyncBroker().list()] == [sandbox.id]
        process = await sandbox.spawn(["seq", "3"])
        assert b"".join([chunk async for chunk in process]) == b"1\n2\n3\n"

        async with sandbox.shell(env={"A": "7"}) as shell:
            streamed = []
            await shell.run("seq $A >new; B=1; echo a", on_stdout=streamed.append)
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(shell.run("sleep 60; B=2"), 0.2)
            assert (streamed, (await shell.run("echo $B")).stdout) == ([b"a\n"], b"1\n")
        assert await sandbox.read_file("new", offset=2, length=3, max_bytes=3) == b"2\n3"
        assert await sandbox.read_file("new", offset=99) == b""

        diff = await sandbox.diff()
        assert b"+7" in await diff.patch_async()
        await diff.apply_async()
    assert (repo / "new").exists()
