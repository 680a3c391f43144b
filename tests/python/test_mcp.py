"""`sandboxer mcp`, driven by the official client."""

import asyncio
import re
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from mcp import ClientSession, StdioServerParameters
from mcp.client.stdio import stdio_client

from sandboxer import Sandbox

SERVER = [sys.executable, "-m", "sandboxer", "mcp"]


@pytest.fixture
def connect(tmp_path):
    (tmp_path / "repo").mkdir()
    (tmp_path / "repo/notes").write_bytes(b"one\r\ntwo\r\ntwo\r\n")

    @asynccontextmanager
    async def connect(*flags):
        args = [*SERVER[1:], f"--state-dir={tmp_path}/state", *flags]
        server = StdioServerParameters(command=SERVER[0], args=args, cwd=tmp_path / "repo")
        with open(tmp_path / "log", "a") as log:
            async with stdio_client(server, log) as streams, ClientSession(*streams) as session:
                await session.initialize()

                async def call(tool, fails=False, **arguments):
                    result = await session.call_tool(tool, arguments)
                    assert result.is_error == fails, result
                    return result.content[0].text

                call.session = session
                yield call

    return connect


async def test_the_work_is_there_under_its_name_when_the_client_has_gone(connect, tmp_path):
    page = (Path(__file__).parents[2] / "docs/mcp.md").read_text()
    flags = re.search(r"-- sandboxer mcp (.*)", page)[1].split()
    async with connect(*flags) as call:
        tools = (await call.session.list_tools()).tools
        assert len(tools) == 11 and all(tool.description for tool in tools)
        assert "2 times" in await call(
            "edit_file", True, path="notes", old_text="two", new_text="2"
        )
        await call("edit_file", path="notes", old_text="one\ntwo", new_text="1\n2")
        await call("write_file", path="sub/new", content="é")
        assert await call("list_dir") == "notes\t11\nsub/\n"
        assert "+é" in await call("diff")
    assert Sandbox.attach("work").status().state == "stopped"
    assert (tmp_path / "repo/notes").read_bytes().startswith(b"one")
    async with connect(*flags) as call:
        assert await call("read_file", path="notes") == "1\r\n2\r\ntwo\r\n"
    assert len(Sandbox.attach("work").diff().changes) == 2

    other = subprocess.run(
        [*SERVER, "--name=work", "--network=internet"], capture_output=True, check=False
    )
    assert (other.returncode, other.stdout) == (1, b"") and b"another network" in other.stderr


async def test_output_is_bounded_and_says_how_to_get_the_rest(connect):
    async with connect() as call:
        said = await call("exec", command="seq 300000 | tee many; echo >&2 last; exit 3")
        assert len(said) < 33_000 and said.startswith("1\n") and "last\n[exit code 3; " in said
        first = await call("read_file", path="many")
        line = int(re.search(r"from offset (\d+)", first)[1])
        assert len(first) < 33_000 and f"\n{line - 1}\n[" in first
        assert await call("read_file", path="many", offset=299_999) == "299999\n300000\n"
        assert (await call("read_file", path="many", offset=7, limit=1)).startswith("7\n[")
        assert "added many" in await call("diff")
        assert "is not text" in await call("read_file", True, path="/usr/bin/env")
        assert "timed out" in await call("exec", argv=["sleep", "60"], timeout=0.1)
        assert "either" in await call("exec", True)
        assert "expected one of" in await call("exec", True, cmd="ls")
        both = await asyncio.gather(*(call("exec", command=f"sleep 0.1; echo {n}") for n in "ab"))
        assert both == ["a\n[exit code 0]", "b\n[exit code 0]"]


async def test_processes_snapshots_and_a_long_rest(connect, sandbox, broker):
    strangers = sandbox.snapshot("label").snapshot_id
    async with connect("--name=mine") as call:
        process = (await call("spawn", command="echo up; sleep 60")).split()[-1]
        assert await call("read_process", process_id=process, wait=20) == "up\n[still running]"
        await call("kill_process", process_id=process)
        assert await call("read_process", process_id=process) == "[killed by signal 9]"

        saved = (await call("snapshot")).split()[-1]
        await call("exec", command="touch new")
        for name in strangers, "label":
            assert saved in await call("rollback", True, snapshot=name)
            assert "no snapshot" in await call("diff", True, since=name)
        undone = (await call("rollback", snapshot=saved)).split()[-1]
        assert await call("list_dir") == "[the folder is empty]"
        await call("rollback", snapshot=undone)

        Sandbox.attach("mine").set_ttl(0.01)
        while broker.get("mine").state != "expired":
            await asyncio.sleep(0.01)
        assert re.fullmatch(r"\[.*started again.*\]\nnew\t0\n", await call("list_dir"))
        broker.destroy("mine")
        assert "was destroyed" in await call("list_dir", True)
