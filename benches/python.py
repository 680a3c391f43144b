"""A warm exec from Python, beside `subprocess.run` in the same run. `scripts/bench` runs this."""

import asyncio
import subprocess
import tempfile
import time
from collections.abc import Awaitable, Callable

from sandboxer import AsyncSandbox, Sandbox

ARGV = ["/bin/true"]
ROUNDS = 3000
WARM_UP = 300


async def race(contestants: dict[str, Callable[[], object]]) -> None:
    """Runs each in turn, in an order that rotates, and prints each time's ratio to the first."""
    names = list(contestants)
    times: dict[str, list[float]] = {name: [] for name in names}
    for turn in range((WARM_UP + ROUNDS) * len(names)):
        name = names[(turn + turn // len(names)) % len(names)]
        started = time.perf_counter()
        if isinstance(pending := contestants[name](), Awaitable):
            await pending
        times[name].append(time.perf_counter() - started)

    def ms(name: str, percent: int) -> float:
        return 1e3 * sorted(times[name][WARM_UP:])[ROUNDS * percent // 100]

    print(f"\nWarm exec of /bin/true from Python, {ROUNDS} rounds")
    print(f"{'':32} {'p50 ms':>8} {'p99 ms':>8} {'ratio':>7}")
    for name in names:
        ratio = ms(name, 50) / ms(names[0], 50)
        print(f"{name:32} {ms(name, 50):8.2f} {ms(name, 99):8.2f} {ratio:7.2f}")


async def main() -> None:
    with tempfile.TemporaryDirectory() as state, Sandbox.create(state_dir=state) as blocking:
        awaited = await AsyncSandbox.attach(blocking.id, state_dir=state)
        (await awaited.exec(ARGV)).check()
        await race(
            {
                "subprocess.run, output captured": lambda: subprocess.run(
                    ARGV, capture_output=True
                ),
                "Sandbox.exec": lambda: blocking.exec(ARGV),
                "AsyncSandbox.exec": lambda: awaited.exec(ARGV),
            }
        )


if __name__ == "__main__":
    asyncio.run(main())
