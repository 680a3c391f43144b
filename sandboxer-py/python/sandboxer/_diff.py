"""What has changed in a workspace."""

from __future__ import annotations

from functools import cached_property
from pathlib import Path
from typing import Any

from . import _native
from ._types import Text
from ._waiting import await_, await_change, wait, wait_for_change
from .records import ApplyReport, Branch, Change


class Diff:
    """The changes to a workspace as of one moment. It stays whole when the sandbox is gone.

    It is true if any file or branch has changed. It pickles with the contents of all changed files.

    Attributes:
        changes: Sorted by path.
        branches: Those that were made or moved. The patch lacks their commits; `apply` brings them.
        omitted: What was not compared: pipes, sockets and devices, what may not be read, names that
            git refuses, and what git would ignore, with a `/` after a folder.
        reverted: What an earlier apply wrote and is as in the base again, as after a rollback. The
            next apply takes that back.
    """

    changes: list[Change]
    branches: list[Branch]
    omitted: list[str]
    reverted: list[str]

    def __init__(self, found: _native._Found, state_dir: Path | None) -> None:
        """Use `Sandbox.diff`."""
        self._inner, self._changes, self.branches, omitted, reverted = found
        self._state_dir = state_dir
        self.changes = [Change(_text(path), kind) for path, kind in self._changes]
        self.omitted = [_text(path) for path in omitted]
        self.reverted = [_text(path) for path in reverted]

    @cached_property
    def patch(self) -> bytes:
        """What `git apply` takes, with binaries, modes and links. It is made when first read."""
        return wait(self._inner.patch())

    def apply(
        self, dir: Text | None = None, *, merge: bool = False, dry_run: bool = False
    ) -> ApplyReport:
        """Makes a folder of the host match the sandbox, wholly or not at all.

        It brings the branches to `refs/remotes/sandboxer/NAME/`, and takes back what an earlier
        apply wrote and the sandbox has since undone. `Broker.undo` puts back what it replaced.

        Args:
            dir: By default, the repo that the sandbox was created on.
            merge: Merges a text file that both sides have changed, three ways.
            dry_run: Only checks, and says what would be done.

        Raises:
            ConflictError: The host has its own changes to a path that it would write, or with
                `merge` to the same lines.
        """
        return wait_for_change(self._inner.apply(dir, merge=merge, dry_run=dry_run))

    async def apply_async(
        self, dir: Text | None = None, *, merge: bool = False, dry_run: bool = False
    ) -> ApplyReport:
        """`apply`, for a task."""
        return await await_change(self._inner.apply(dir, merge=merge, dry_run=dry_run))

    async def patch_async(self) -> bytes:
        """`patch`, for a task."""
        if "patch" not in vars(self):
            self.patch = await await_(self._inner.patch())
        return self.patch

    def to_dict(self) -> dict[str, Any]:
        """The JSON form, which has no patch."""
        return {
            "changes": [change.to_dict() for change in self.changes],
            "branches": [branch.to_dict() for branch in self.branches],
            "omitted": self.omitted,
            "reverted": self.reverted,
        }

    def __bool__(self) -> bool:
        return bool(self.changes or self.branches)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self._inner.pack(), self._state_dir)

    def __repr__(self) -> str:
        return f"<Diff of {len(self.changes)} change{'' if len(self.changes) == 1 else 's'}>"


def _text(path: bytes) -> str:
    return path.decode("utf-8", "surrogateescape")


def _unpickle(packed: bytes, state_dir: Path | None) -> Diff:
    # On another machine, the program that applies it comes from the default state directory.
    state_dir = state_dir if state_dir and state_dir.is_dir() else None
    return Diff(_native.Diff.unpack(packed, state_dir), state_dir)
