"""An asyncio server that gives each connection a sandbox of its own, and fifty clients to try it.

A client sends an argv as a line of JSON, and gets the result or the error as another.
"""

import asyncio
import json
import tempfile
from pathlib import Path

from sandboxer import AsyncSandbox, SandboxerError

CLIENTS = 50


async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        async with AsyncSandbox.create(ttl="10m") as sandbox:
            async for line in reader:
                try:
                    reply = (await sandbox.exec(json.loads(line), timeout=30)).to_dict()
                except SandboxerError as error:
                    reply = {"error": error.to_dict()}
                writer.write(json.dumps(reply).encode() + b"\n")
                await writer.drain()
    finally:
        writer.close()


async def client(socket: Path, number: int) -> bool:
    """Leaves its number in a file, and says whether it finds that one there later."""
    reader, writer = await asyncio.open_unix_connection(socket)
    for argv in (["sh", "-c", f"echo {number} >mine; sleep 1"], ["cat", "mine"]):
        writer.write(json.dumps(argv).encode() + b"\n")
        reply = json.loads(await reader.readline())
    writer.write_eof()
    await reader.read()  # The server hangs up once the sandbox is destroyed.
    writer.close()
    return int(reply["stdout"]) == number


async def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        socket = Path(folder) / "socket"
        async with await asyncio.start_unix_server(serve, socket):
            found = await asyncio.gather(*(client(socket, number) for number in range(CLIENTS)))
    print(f"{sum(found)} of {CLIENTS} clients had a sandbox to themselves")
    if not all(found):
        raise SystemExit(1)


if __name__ == "__main__":
    asyncio.run(main())
