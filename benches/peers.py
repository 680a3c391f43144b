"""sandboxer from Python, beside its peers in one run: `scripts/bench peers`.

Arguments name the parts to run: exec, life and output. The exec part draws `docs/speed.svg`.
"""

import asyncio
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import chart
import nono_py
import sandlock
import streams
from turns import Contestant, race

from sandboxer import AsyncSandbox, Sandbox

HOST, ENGINES = ("namespace", "bwrap"), ("podman", "docker")
TRUE = ["/bin/true"]
BWRAP = ["bwrap", "--unshare-all", "--ro-bind", "/", "/", "--proc", "/proc", "--dev", "/dev"]
SYSTEM = [path for path in ("/usr", "/lib", "/lib64", "/bin", "/etc") if os.path.exists(path)]


def command(*argv: str) -> Callable[[], object]:
    return lambda: subprocess.run([*argv, *TRUE], capture_output=True, check=True)


def exec_in(sandbox: Sandbox) -> Callable[[], object]:
    return lambda: sandbox.exec(TRUE).check()


async def warm_exec() -> None:
    allowed = nono_py.CapabilitySet()
    for path in SYSTEM:
        allowed.allow_path(path, nono_py.AccessMode.READ)
    allowed.block_network()
    locked = sandlock.Sandbox(fs_readable=SYSTEM)

    def with_nono() -> None:
        assert nono_py.sandboxed_exec(allowed, TRUE, cwd="/usr").exit_code == 0

    def with_sandlock() -> None:
        assert locked.run(TRUE).success

    with ExitStack() as stack:
        ours = {name: stack.enter_context(Sandbox.create(backend=name)) for name in HOST}
        for name in ENGINES:
            profile = os.environ["SANDBOXER_TEST_PROFILE"]
            ours[name] = stack.enter_context(Sandbox.create(profile, backend=name))
        awaited = await AsyncSandbox.attach(ours["namespace"].id)
        rows = await race(
            "Warm exec of /bin/true, with its output captured",
            30,
            Contestant("subprocess.run", command(), 100),
            *(Contestant(f"sandboxer, {name}", exec_in(it), 100) for name, it in ours.items()),
            Contestant("sandboxer, namespace, async", lambda: awaited.exec(TRUE), 100),
            Contestant("nono-py", with_nono, 20),
            Contestant("bwrap", command(*BWRAP), 20),
            Contestant("sandlock", with_sandlock, 20),
            *(Contestant(f"{it} exec", command(it, "exec", ours[it].id), 4) for it in ENGINES),
        )
    (Path(__file__).parents[1] / "docs/speed.svg").write_text(chart.draw(rows))


async def life() -> None:
    def live(backend: str) -> Callable[[], object]:
        def once() -> None:
            with Sandbox.create(backend=backend) as sandbox:
                sandbox.exec(TRUE).check()

        return once

    ours = (Contestant(f"sandboxer, {name}", live(name), 10) for name in HOST)
    await race("Create, exec, destroy", 30, Contestant("bwrap", command(*BWRAP), 10), *ours)


async def output() -> None:
    with Sandbox.create() as sandbox:
        await streams.output(sandbox)


PARTS = {"exec": warm_exec, "life": life, "output": output}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as state:
        os.environ["SANDBOXER_STATE_DIR"] = state
        for part in sys.argv[1:] or PARTS:
            asyncio.run(PARTS[part]())
