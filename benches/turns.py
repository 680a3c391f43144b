"""Times several contestants in turn, and prints each one's ratio to the first."""

import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

import chart


class Contestant(NamedTuple):
    name: str
    run: Callable[[], object]
    # Runs in a row. An engine goes on working for a while after its command has returned.
    streak: int
    # Comes before each run, and is not timed.
    prepare: Callable[[], object] = lambda: None


async def race(title: str, turns: int, *contestants: Contestant) -> list[chart.Row]:
    """Gives each a turn, in an order that rotates. The first round only warms up."""
    times: dict[str, list[float]] = {it.name: [] for it in contestants}
    for turn in range((turns + 1) * len(contestants)):
        round_, place = divmod(turn, len(contestants))
        name, run, streak, prepare = contestants[(round_ + place) % len(contestants)]
        time.sleep(0.03)
        for _ in range(streak):
            prepare()
            started = time.perf_counter()
            if isinstance(pending := run(), Awaitable):
                await pending
            times[name] += [1e3 * (time.perf_counter() - started)] if round_ else []

    print(f"\n{title}\n{'':32} {'runs':>6} {'p50 ms':>8} {'p99 ms':>8} {'ratio':>7}")
    rows = []
    for name, own in times.items():
        p50, p99 = (sorted(own)[len(own) * percent // 100] for percent in (50, 99))
        rows.append(chart.Row(name, p50, p99))
        print(f"{name:32} {len(own):6} {p50:8.2f} {p99:8.2f} {p50 / rows[0].p50:7.2f}")
    return rows
