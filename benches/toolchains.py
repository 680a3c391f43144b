"""What `toolchains = "auto"` adds to a create, and to a project's tests.

benches/toolchains.py [FOLDER COMMAND...]

With no arguments the project is more-itertools, from its source distribution.
"""

import asyncio
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from turns import Contestant, race

import sandboxer

AUTO = {"toolchains": "auto"}


def download(folder: Path) -> Path:
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--no-binary=:all:"]
    subprocess.run([*pip, "--dest", folder, "more-itertools==10.5.0"], check=True)
    with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
        archive.extractall(folder, filter="data")
    return folder / "more-itertools-10.5.0"


async def main(scratch: Path, arguments: list[str]) -> None:
    state = scratch / "state"
    made: list[sandboxer.Sandbox] = []

    def create(overrides: dict[str, str]) -> None:
        made.append(sandboxer.Sandbox.create(overrides=overrides, state_dir=state))

    def destroy() -> None:
        while made:
            made.pop().destroy()

    plain, auto = await race(
        "A create",
        30,
        Contestant("with no toolchain", lambda: create({}), 10, destroy),
        Contestant("with auto", lambda: create(AUTO), 10, destroy),
    )
    destroy()
    print(f"It adds {auto.p50 - plain.p50:.2f} ms")

    project, *argv = arguments or [str(download(scratch)), "python3", "-m", "unittest"]
    with sandboxer.Sandbox.create(repo=project, overrides=AUTO, state_dir=state) as sandbox:

        def on_the_host() -> None:
            subprocess.run(argv, cwd=project, capture_output=True, check=True)

        await race(
            " ".join(argv),
            9,
            Contestant("on the host", on_the_host, 1),
            Contestant("in a sandbox", lambda: sandbox.exec(argv).check(), 1),
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        asyncio.run(main(Path(name), sys.argv[1:]))
