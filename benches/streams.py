"""Times a sandbox's streamed output beside a pipe."""

import subprocess

from turns import Contestant, race

from sandboxer import Sandbox

OUTPUT = 512 << 20


async def output(sandbox: Sandbox) -> None:
    await output_of(sandbox, "small writes", ["head", "-c", str(OUTPUT), "/dev/zero"])
    large = ["dd", "if=/dev/zero", "bs=1M", f"count={OUTPUT >> 20}", "status=none"]
    await output_of(sandbox, "writes of 1 MiB", large)


async def output_of(sandbox: Sandbox, writes: str, argv: list[str]) -> None:
    def piped() -> None:
        with subprocess.Popen(argv, stdout=subprocess.PIPE, bufsize=0) as child:
            assert (pipe := child.stdout)
            assert sum(map(len, iter(lambda: pipe.read(256 << 10), b""))) == OUTPUT

    def streamed() -> None:
        lengths: list[int] = []
        sandbox.exec(argv, on_stdout=lambda chunk: lengths.append(len(chunk)))
        assert sum(lengths) == OUTPUT

    contestants = Contestant("a pipe", piped, 1), Contestant("sandboxer", streamed, 1)
    await race(f"512 MiB of streamed output, in {writes}", 20, *contestants)
