import asyncio
import io
import json
import urllib.request
from pathlib import Path

import pytest
from agents.sandbox import LocalSnapshotSpec, Manifest, errors
from agents.sandbox.entries import File
from agents.sandbox.types import User

from sandboxer.openai_agents import SandboxClient, SandboxClientOptions

MUST_PASS = 3


@pytest.mark.parametrize("is_deleted", [False, True])
async def test_a_session_is_resumed_in_its_sandbox_or_from_its_snapshot(
    image, tmp_path, is_deleted
):
    client = SandboxClient()
    session = await client.create(
        snapshot=LocalSnapshotSpec(base_path=tmp_path),
        manifest=Manifest(root="/app", entries={"first": File(content=b"1")}),
        options=SandboxClientOptions(image=image),
    )
    async with session:
        await session.write(Path("sub/second"), io.BytesIO(b"2"))
        assert (await session.exec("touch /outside; ln -s /app/first link")).ok()
    if is_deleted:
        await client.delete(session)
    payload = json.loads(json.dumps(client.serialize_session_state(session.state)))
    async with await client.resume(client.deserialize_session_state(payload)) as again:
        assert (await again.exec("cat link sub/second")).stdout == b"12"
        assert (await again.exec("test -e /outside")).ok() != is_deleted
    await client.delete(again)


async def test_users_variables_terminals_ports_and_faults(image):
    manifest = Manifest(users=[User(name="ann")], environment={"value": {"HF_TOKEN": "x"}})
    options = SandboxClientOptions(image=image, exposed_ports=(8000,))
    client = SandboxClient()
    async with await client.create(manifest=manifest, options=options) as session:
        assert (await session.exec("echo $(whoami) $HF_TOKEN", user="ann")).stdout == b"ann x\n"
        with pytest.raises(errors.ExecTimeoutError):
            await session.exec("sleep 60", timeout=0.1)
        with pytest.raises(errors.WorkspaceReadNotFoundError):
            await session.read(Path("missing"))

        started = await session.pty_exec_start(
            "read a; echo got $a; exit 3", tty=True, yield_time_s=0
        )
        ended = await session.pty_write_stdin(
            session_id=started.process_id, chars="b\n", yield_time_s=20
        )
        assert (ended.process_id, ended.exit_code) == (None, 3) and b"got b" in ended.output

        await session.pty_exec_start("echo up >index.html; python3 -m http.server", yield_time_s=0)
        await session.exec("until curl -s 127.0.0.1:8000; do sleep 0.1; done", timeout=30)
        url = f"http://127.0.0.1:{(await session.resolve_exposed_port(8000)).port}"
        assert (await asyncio.to_thread(urllib.request.urlopen, url)).read() == b"up\n"
    with pytest.raises(errors.ExecTransportError, match="has stopped"):
        await session.exec("true")
    await client.delete(session)
