"""Background processes, members, frames and forwards."""

import asyncio
import pickle
import socket
import urllib.request

import pytest

from sandboxer import AsyncSandbox, errors, frames


def test_a_process_is_written_read_and_found_again(sandbox):
    process = sandbox.spawn(["sh", "-c", "read line; seq 3000000; echo $line >&2"])
    with pytest.raises(TimeoutError):
        process.read(timeout=0)
    assert process.poll() is None
    process.write("hi\n")
    result = process.wait(30)
    assert (result.ok, result.truncated, process.read("stderr")) == (True, True, b"hi\n")
    [again] = sandbox.processes()
    chunks = list(iter(again.read, b""))
    assert (again.id, again.info.running) == (process.id, False)
    assert chunks[0].lost + len(b"".join(chunks)) == result.stdout_total
    with pytest.raises(TypeError):
        sandbox.spawn("ls")


def test_a_cancelled_read_loses_nothing():
    async def main():
        async with AsyncSandbox.create() as sandbox:
            process, seen = await sandbox.spawn(["cat"]), b""
            for turn in range(200):
                reading = asyncio.create_task(process.read())
                await process.write(b"x")
                await asyncio.sleep(turn % 3 / 10000)
                reading.cancel()
                [read] = await asyncio.gather(reading, return_exceptions=True)
                seen += read if isinstance(read, bytes) else await process.read(timeout=10)
            return seen

    assert asyncio.run(main()) == b"x" * 200


def test_a_members_handle_stays_theirs(sandbox, broker):
    bob = pickle.loads(pickle.dumps(sandbox.as_member("bob")))
    with pytest.raises(errors.NotGrantedError):
        bob.exec(["true"])
    assert [sandbox.grant("bob")] == sandbox.members()
    with bob:
        assert bob.spawn(["cat"], pty=(24, 80)).info.member == "bob"
    sandbox.revoke("bob")
    assert sandbox.processes()[0].wait(30).signal == 9
    assert [entry.grantee for entry in broker.audit(sandbox.id) if entry.grantee] == ["bob", "bob"]


def test_frames_go_to_text_and_back(sandbox):
    assert frames.parse(frames.input(b"\xff")) == frames.Frame(kind="input", data=b"\xff")
    assert frames.parse(frames.resize(40, 120)) == frames.Frame(kind="resize", rows=40, cols=120)
    assert frames.parse(frames.status(sandbox, 1, 2)).name == sandbox.id
    assert frames.parse(frames.acl(sandbox)).drivers == ["user"]
    assert frames.parse("hello") is None
    with pytest.raises(ValueError, match="malformed"):
        frames.parse('{"_sbx":"input"}')
    stream = frames.Stream(sandbox.spawn(["printf", "abc"]), max_bytes=2, max_rate=1000)
    assert list(stream) == [frames.data("ab"), frames.data("c")]


@pytest.mark.parametrize("shared", [False, True])
def test_a_forward_reaches_a_server_inside(sandbox, shared):
    sandbox.write_file("page", "hello")
    server = sandbox.spawn(["python3", "-u", "-m", "http.server", "-b", "127.0.0.1", "8000"])
    server.read(timeout=30)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with (
        sandbox.forward(8000, shared=shared) as forward,
        direct.open(f"http://127.0.0.1:{forward.host_port}/page") as response,
    ):
        assert response.read() == b"hello"
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", forward.host_port))
