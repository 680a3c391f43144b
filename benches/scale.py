"""A thousand live sandboxes, and a hundred thousand execs in one: `scripts/bench scale`."""

import os
import resource
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

from sandboxer import Broker, Sandbox

# What no reclaim gives back: the pages of programs, and all that the kernel allocates for itself.
IN_USE = ("AnonPages", "Shmem", "Slab", "KernelStack", "PageTables", "Percpu")


def kib(path: str) -> dict[str, int]:
    lines = (line.split() for line in Path(path).read_text().splitlines())
    return {words[0].rstrip(":"): int(words[1]) for words in lines if words[-1] == "kB"}


def ms(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return 1e3 * (time.perf_counter() - started)


def nanoseconds_run(pids: list[int | None]) -> int:
    tasks = (task for pid in pids for task in Path(f"/proc/{pid}/task").iterdir())
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks)


def crowd(create: Callable[[], Sandbox] = Sandbox.create) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    broker, before = Broker(), kib("/proc/meminfo")
    sandboxes: list[Sandbox] = []
    creates, lists = [], {}
    while len(sandboxes) < 1000:
        creates.append(ms(lambda: sandboxes.append(create())))
        sandboxes[-1].exec(["/bin/true"]).check()
        if len(sandboxes) in (100, 1000):
            lists[len(sandboxes)] = median(ms(broker.list) for _ in range(31))
    pids = [sandbox.status().reachability.pid for sandbox in sandboxes]
    busy = nanoseconds_run(pids)
    time.sleep(10)
    busy, after = nanoseconds_run(pids) - busy, kib("/proc/meminfo")

    each = {name: (after[name] - before[name]) // 1000 for name in IN_USE}
    first, last = median(creates[:100]), median(creates[-100:])
    print("\n1,000 live sandboxes, each after one exec")
    print(f"KiB each: {sum(each.values())}, of which {each}")
    print(f"KiB each, by the fall in free memory: {(before['MemFree'] - after['MemFree']) // 1000}")
    print(f"Processor time of all guests in 10 idle seconds: {busy / 1e6:.1f} ms")
    print(
        f"Create, first and last hundred: {first:.2f} and {last:.2f} ms, ratio {last / first:.2f}"
    )
    print(f"list: {lists[100]:.1f} and {lists[1000]:.1f} ms, ratio {lists[1000] / lists[100]:.2f}")
    for sandbox in sandboxes:
        sandbox.destroy()


def endurance() -> None:
    print(f"\n{'execs':>7}  the caller's, and then the guest's, KiB and descriptors")
    with Sandbox.create() as sandbox:
        pids = [os.getpid(), sandbox.status().reachability.pid]
        for count in range(1, 100_001):
            sandbox.exec(["/bin/true"]).check()
            if count in (1000, 10_000, 100_000):
                memory = [kib(f"/proc/{pid}/status")["VmRSS"] for pid in pids]
                descriptors = [len(os.listdir(f"/proc/{pid}/fd")) for pid in pids]
                print(f"{count:7} ", *zip(memory, descriptors, strict=True))


if __name__ == "__main__":
    for part in (endurance, crowd):
        with tempfile.TemporaryDirectory() as state:
            os.environ["SANDBOXER_STATE_DIR"] = state
            part()
