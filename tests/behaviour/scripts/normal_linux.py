"""Uses what ordinary Python programs take for granted, and names each thing that worked."""

import asyncio
import multiprocessing
import os
import shutil
import socket
import ssl


async def echo():
    child = await asyncio.create_subprocess_exec("echo", "hi", stdout=asyncio.subprocess.PIPE)
    return (await child.communicate())[0]


if __name__ == "__main__":
    with multiprocessing.Pool(2) as pool:
        assert pool.map(abs, [-1, -2]) == [1, 2]
    assert asyncio.run(echo()) == b"hi\n"
    assert ssl.create_default_context().cert_store_stats()["x509_ca"] > 0
    with socket.create_server(("127.0.0.1", 0)) as server:
        socket.create_connection(("localhost", server.getsockname()[1])).close()
    assert os.ttyname(os.openpty()[1]).startswith("/dev/pts/")
    shutil.copyfile(__file__, "copy")
    os.nice(1)
    os.sched_setaffinity(os.getpid(), os.sched_getaffinity(0))
    print("pool asyncio ssl server terminal")
