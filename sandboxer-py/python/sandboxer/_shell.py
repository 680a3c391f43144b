"""Handles on kept shells."""

from __future__ import annotations

from collections.abc import Callable

from . import _native
from ._twins import Awaiting, Blocking, awaited
from ._types import Duration, Size, Text
from .records import ExecResult


class _ShellHandle:
    __slots__ = ("_inner",)

    def __init__(self, native: _native.Shell) -> None:
        """Use a sandbox's `shell`."""
        self._inner = native


class Shell(_ShellHandle, Blocking):
    """A shell that keeps its folder, variables and functions from one `run` to the next.

    Leaving a `with` block on it closes it, and so does dropping it.
    """

    __slots__ = ()

    def run(
        self,
        command: Text,
        *,
        timeout: Duration | None = None,
        max_output: Size | None = None,
        merge_stderr: bool = False,
        on_stdout: Callable[[bytes], object] | None = None,
        on_stderr: Callable[[bytes], object] | None = None,
    ) -> ExecResult:
        """Runs the text of a command, or of several. The other arguments are as for `exec`.

        Its stdin is `/dev/null`, and runs wait for each other. A timeout or a cancel ends the
        command with all that it started, and leaves the shell.

        Raises:
            ProcessNotFoundError: The shell has ended, as by an earlier `exit`.
        """
        streamed = (on_stdout is not None, on_stderr is not None)
        call = self._inner.run(
            command, streamed, timeout=timeout, max_output=max_output, merge_stderr=merge_stderr
        )
        return self._wait(call, (on_stdout, on_stderr))

    def close(self) -> None:
        """Ends the shell, and what still runs under it. It can be repeated."""
        return self._wait(self._inner.close())

    def __enter__(self) -> Shell:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncShell(_ShellHandle, Awaiting):
    """`Shell`, with every method awaited."""

    __slots__ = ()

    run = awaited(Shell.run)
    close = awaited(Shell.close)

    async def __aenter__(self) -> AsyncShell:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
