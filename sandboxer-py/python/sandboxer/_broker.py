"""The operator's view."""

from __future__ import annotations

import builtins
import json
import os
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any

from . import _native
from ._twins import Blocking
from ._types import Duration, Size, Text
from .records import ApplyReport, AuditEntry, Diagnosis, GcReport, Image, Snapshot, Status


class BrokerHandle:
    __slots__ = ("_inner",)

    def __init__(self, state_dir: Text | None = None) -> None:
        """The default is `SANDBOXER_STATE_DIR`, or else `$XDG_STATE_HOME/sandboxer`."""
        self._inner = _native.Broker(state_dir)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._inner.state_dir,)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(state_dir={str(self._inner.state_dir)!r})"


class Broker(BrokerHandle, Blocking):
    """Every sandbox of one state directory, whichever process made it. It needs no identity.

    An `id` may also be a name that only one project has.
    """

    __slots__ = ()

    def list(
        self, *, state: str | None = None, project: str | None = None
    ) -> builtins.list[Status]:
        """The sandboxes, oldest first. One whose record cannot be read is listed as `failed`."""
        return self._wait(self._inner.list(state=state, project=project))

    def get(self, id: str) -> Status:
        """One sandbox's status."""
        return self._wait(self._inner.get(id))

    def stop(self, id: str) -> Status:
        """Ends every process of a sandbox and keeps its files, for `Sandbox.resume`."""
        return self._wait_for_change(self._inner.stop(id))

    def destroy(self, id: str) -> None:
        """Kills what runs in a sandbox and removes its files. Its record stays until `gc`."""
        return self._wait(self._inner.destroy(id))

    def audit(
        self, id: str, *, tail: int | None = None, since: datetime | Duration | None = None
    ) -> builtins.list[AuditEntry]:
        """Every request that was made of a sandbox, refused ones included, oldest first.

        `tail` keeps the last so many, and `since` those from a time on, or from that long ago.
        """
        return self._then(Broker.iter_audit(self, id, tail=tail, since=since), builtins.list)

    def iter_audit(
        self, id: str, *, tail: int | None = None, since: datetime | Duration | None = None
    ) -> Iterator[AuditEntry]:
        """As `audit`, one entry at a time: for a log that is too long to hold."""
        start = since.astimezone().isoformat() if isinstance(since, datetime) else since
        return self._wait(self._inner.audit(id, tail=tail, since=start))

    def doctor(self, backend: str | None = None) -> builtins.list[Diagnosis]:
        """Tries each backend, or one, and gives the cause and the fix for any that fails."""
        return self._wait(self._inner.doctor(backend=backend))

    def profile(self, reference: Text) -> dict[str, Any]:
        """Checks a profile, by name or path, and gives it with every key."""
        keys: dict[str, Any] = self._then(self._wait(self._inner.profile(reference)), json.loads)
        return keys

    def gc(
        self, *, older_than: Duration | None = None, dry_run: bool = False, all: bool = False
    ) -> GcReport:
        """Removes what ended `older_than` ago, by default a day, and what crashes left.

        Unless `all`, it spares a sandbox whose changes were never applied, pulled or snapshotted.
        """
        return self._wait(self._inner.gc(older_than=older_than, dry_run=dry_run, all=all))

    def undo(self, dir: Text) -> ApplyReport:
        """Puts back what the last apply or pull in a folder replaced, and removes what it added.

        Called again, it undoes the one before. Each can be undone for a week.

        Raises:
            ConflictError: One of those files has been changed since.
        """
        return self._wait_for_change(self._inner.undo(dir))

    def snapshots(self) -> builtins.list[Snapshot]:
        """The snapshots, oldest first."""
        return self._wait(self._inner.snapshots())

    def export_snapshot(
        self, snapshot: Snapshot | str, path: Text, *, with_secrets: bool = False
    ) -> Snapshot:
        """Writes a snapshot to a file, whole or not at all.

        Unless `with_secrets`, credentials are left out, and the result's `withheld` names them.
        """
        return self._wait_for_change(
            self._inner.export_snapshot(snapshot, path, with_secrets=with_secrets)
        )

    def import_snapshot(
        self,
        path: Text,
        *,
        label: str | None = None,
        project: str | None = None,
        replace: bool = False,
        max_bytes: Size | None = None,
    ) -> Snapshot:
        """Adds the snapshot in a file, under its id and by default its label and project.

        It runs nothing. One that expands past `max_bytes`, by default 64 GiB, is `too_large`.
        """
        call = self._inner.import_snapshot(
            path, label=label, project=project, replace=replace, max_bytes=max_bytes
        )
        return self._wait_for_change(call)

    def delete_snapshot(self, snapshot: Snapshot | str) -> None:
        """Deletes a snapshot. Sandboxes that were made from it are not affected."""
        return self._wait(self._inner.delete_snapshot(snapshot))

    def images(self) -> builtins.list[Image]:
        """The images that the `namespace` backend has, oldest first."""
        return self._wait(self._inner.images())

    def pull_image(self, name: str, *, max_bytes: Size | None = None) -> Image:
        """Fetches an image from its registry. Only the layers that are not here are downloaded.

        One that expands past `max_bytes`, by default 64 GiB, is `too_large`.
        """
        return self._wait_for_change(self._inner.pull_image(name, max_bytes=max_bytes))

    def build_image(
        self,
        context: Text,
        *,
        dockerfile: Text | None = None,
        target: str | None = None,
        args: Mapping[str, str] | None = None,
        name: str | None = None,
        network: str | None = None,
        no_cache: bool = False,
        with_secrets: bool = False,
    ) -> Image:
        """Builds the image of a Dockerfile, with no engine. Each finished step is cached.

        Args:
            context: The folder that `COPY` reads.
            dockerfile: In place of `Dockerfile`. A relative path starts at the context.
            target: The stage to build. The default is the last.
            args: The values of `ARG`s.
            name: A name for the image.
            network: What `RUN` reaches. The default is `internet`.
            no_cache: Makes each step anew.
            with_secrets: Lets the Dockerfile copy the credentials in its context.

        Raises:
            BuildFailedError: With the step, its line and its last output.
        """
        call = self._inner.build_image(
            context,
            dockerfile=dockerfile and os.fsdecode(dockerfile),
            target=target,
            args=args and dict(args),
            name=name,
            network=network,
            no_cache=no_cache,
            with_secrets=with_secrets,
        )
        return self._wait_for_change(call)

    def import_image(
        self, path: Text, *, name: str | None = None, max_bytes: Size | None = None
    ) -> Image:
        """Adds the image in an OCI layout, a file from `docker save`, or a root filesystem's tar.

        It gets `name`, or else the name that it has in the file.
        """
        return self._wait_for_change(self._inner.import_image(path, name=name, max_bytes=max_bytes))

    def export_image(self, name: str, path: Text, *, with_secrets: bool = False) -> Image:
        """Writes an image to a file that `docker load` takes, whole or not at all.

        Unless `with_secrets`, committed credentials are left out, and `withheld` names them.
        """
        return self._wait_for_change(
            self._inner.export_image(name, path, with_secrets=with_secrets)
        )

    def delete_image(self, name: str) -> None:
        """Deletes an image by name or digest. What rests on it is not affected."""
        return self._wait(self._inner.delete_image(name))

    def prune_images(self, *, dry_run: bool = False) -> builtins.list[Image]:
        """Removes the images that have no name and that nothing rests on, and gives them."""
        return self._wait(self._inner.prune_images(dry_run=dry_run))
