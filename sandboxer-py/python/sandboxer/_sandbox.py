"""The blocking handle."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from . import _native
from ._diff import Diff
from ._handle import Creation, Handle, to_json, warn
from ._process import Forward, Process
from ._shell import Shell
from ._twins import Blocking
from ._types import Argv, Data, Duration, Env, Size, Text
from .errors import SandboxNotFoundError
from .records import (
    ApplyReport,
    ExecResult,
    FileInfo,
    Identity,
    Image,
    Member,
    Snapshot,
    Status,
    SyncReport,
    TransferReport,
)


class Sandbox(Handle, Blocking):
    """A handle on a sandbox, from `create` or `attach`.

    It can be shared by threads, used after a fork, and pickled for another process. Dropping it
    stops nothing: a sandbox ends when it is destroyed, when it expires, or with its creator.

    Inside, a relative path starts at the working directory and an absolute one is the sandbox's
    own. File calls have the workload's permissions.
    """

    __slots__ = ()

    _shell_class = Shell

    @classmethod
    def create(
        cls,
        profile: Text | None = None,
        *,
        name: str | None = None,
        repo: Text | None = None,
        snapshot: Snapshot | str | None = None,
        backend: str | None = None,
        image: str | None = None,
        build: Text | None = None,
        ttl: Duration | None = None,
        overrides: Mapping[str, Any] | None = None,
        identity: Identity | None = None,
        detach: bool = False,
        allow_unisolated: bool = False,
        state_dir: Text | None = None,
    ) -> Sandbox:
        """Creates a sandbox. Leaving a `with` block on it destroys it.

        Args:
            profile: A profile's name or path. The default is `agent-dev`.
            name: What `attach` and `Broker` take in place of its id: 1 to 64 of `A-Za-z0-9._-`. No
                other sandbox of its project has it until this one is destroyed.
            repo: The folder that the workspace is a copy of. Without one, it starts empty.
            snapshot: What it starts from instead. `setup` is skipped, and the default profile is
                that of the snapshot's sandbox.
            backend: Overrides the profile's backend.
            image: Overrides the profile's image.
            build: The folder of a Dockerfile, whose image takes the place of the profile's.
            ttl: Overrides the profile's time to live.
            overrides: Any keys of the profile, as in `{"exec": {"timeout": 30}}`.
            identity: What the sandbox is bound to, and `attach` must repeat.
            detach: Lets it outlive this process, until its expiry.
            allow_unisolated: Consents to a backend that has no isolation.
            state_dir: In place of `SANDBOXER_STATE_DIR` or `$XDG_STATE_HOME/sandboxer`.

        Warns:
            SandboxerWarning: For each of the status's `warnings`.
        """
        broker = _native.Broker(state_dir)
        call = broker.create(
            profile,
            repo,
            snapshot,
            to_json(overrides),
            identity,
            name=name,
            backend=backend,
            image=image,
            build=build and os.path.abspath(os.fsdecode(build)),
            ttl=ttl,
            detach=detach,
            allow_unisolated=allow_unisolated,
        )
        return cls._adopt(call, broker.state_dir, identity)

    @classmethod
    def attach(
        cls, sandbox_id: str, *, identity: Identity | None = None, state_dir: Text | None = None
    ) -> Sandbox:
        """A handle on an existing sandbox, by its id or by its name in the identity's project.

        Each request gives `identity`, and is refused unless that is the sandbox's. Leaving a `with`
        block on it only lets go.
        """
        return cls._attach(sandbox_id, identity, state_dir)

    def __enter__(self) -> Sandbox:
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_ours_to_destroy:
            with suppress(SandboxNotFoundError):  # It had ended, and `gc` has been by.
                self.destroy()

    def status(self) -> Status:
        """The sandbox's status, as of now."""
        return self._wait(self._inner.status())

    def set_ttl(self, duration: Duration) -> Status:
        """Moves the expiry to `duration` from now, within the profile's `max_ttl`."""
        return self._wait_for_change(self._inner.set_ttl(duration))

    def set_network(self, *, mode: str | None = None, allow: Sequence[str] | None = None) -> Status:
        """Changes what the sandbox can reach, and ends the connections that are no longer allowed.

        The change holds through a resume, and forks inherit it.

        Args:
            mode: `none`, `allowlist` or `internet`. The default is the present one; or
                `allowlist`, if that is `none` and `allow` has entries.
            allow: Replaces the profile's `network.allow`.
        """
        return self._wait_for_change(self._inner.set_network(mode=mode, allow=allow))

    def stop(self) -> Status:
        """Ends every process and keeps the files, for `resume`. It can be repeated."""
        return self._wait_for_change(self._inner.stop())

    def resume(self, *, ttl: Duration | None = None, detach: bool = False) -> Status:
        """Starts a sandbox that has stopped or expired, also after a reboot or an upgrade.

        It has the same id, files, diff base and members, and `setup` does not run again. One that
        runs is left as it is. One that was not detached now ends with this process.

        Args:
            ttl: How long it is to live from now. The default is the profile's.
            detach: Lets it outlive this process all the same.

        Returns:
            Its status, whose `unclean_stop` is set if its last writes may be missing.
        """
        return self._wait_for_change(self._inner.resume(ttl=ttl, detach=detach))

    def detach(self) -> Status:
        """Lets a running sandbox outlive this process. It takes `namespace` or `bwrap`."""
        return self._wait_for_change(self._inner.detach())

    def destroy(self) -> None:
        """Kills what runs in the sandbox and removes its files. It can be repeated."""
        return self._wait(self._inner.destroy())

    def exec(
        self,
        argv: Argv,
        *,
        cwd: Text | None = None,
        env: Env | None = None,
        stdin: Data | None = None,
        timeout: Duration | None = None,
        max_output: Size | None = None,
        merge_stderr: bool = False,
        user: str | None = None,
        credential_routes: Iterable[str] = (),
        on_stdout: Callable[[bytes], object] | None = None,
        on_stderr: Callable[[bytes], object] | None = None,
    ) -> ExecResult:
        """Runs a program with exactly these arguments, and waits until it exits.

        A non-zero exit and a timeout are results, not errors. Children that it leaves in the
        background go on. A timeout, a Ctrl-C or an exception in a callback kills all it started.

        Args:
            argv: Never a string. For a shell, say so: `["sh", "-c", text]`.
            cwd: The folder to start in.
            env: Variables to add to the profile's.
            stdin: Its input, which is otherwise `/dev/null`.
            timeout: Counted from its start. The default is the profile's.
            max_output: How much of each stream to keep: the first half and the last half.
            merge_stderr: Sends its stderr into its stdout.
            user: The account to run as, on a backend that has accounts.
            credential_routes: Ids from the profile's catalog, to be checked and audited.
            on_stdout: Called in the waiting thread or task with all of stdout, as it comes.
            on_stderr: Called likewise with all of stderr.
        """
        streamed = (on_stdout is not None, on_stderr is not None)
        call = self._inner.exec(
            argv,
            stdin,
            streamed,
            cwd=cwd,
            env=env,
            timeout=timeout,
            merge_stderr=merge_stderr,
            user=user,
            credential_routes=credential_routes,
            max_output=max_output,
        )
        return self._wait(call, (on_stdout, on_stderr))

    def shell(
        self,
        argv: Argv = ("bash",),
        *,
        cwd: Text | None = None,
        env: Env | None = None,
        user: str | None = None,
        credential_routes: Iterable[str] = (),
    ) -> Shell:
        """Starts a POSIX shell, which keeps its folder and variables from one `run` to the next.

        It takes no exec slot. The arguments are as for `exec`.
        """
        call = self._inner.shell(
            argv, cwd=cwd, env=env, user=user, credential_routes=credential_routes
        )
        return self._then(self._wait(call), self._shell_class)

    def spawn(
        self,
        argv: Argv,
        *,
        cwd: Text | None = None,
        env: Env | None = None,
        timeout: Duration | None = None,
        merge_stderr: bool = False,
        user: str | None = None,
        credential_routes: Iterable[str] = (),
        pty: tuple[int, int] | None = None,
    ) -> Process:
        """Starts a program in the background, where it goes on with no caller.

        It takes no exec slot, and has no timeout unless given. `pty` is the rows and columns of a
        terminal for it. The other arguments are as for `exec`.
        """
        call = self._inner.spawn(
            argv,
            cwd=cwd,
            env=env,
            timeout=timeout,
            merge_stderr=merge_stderr,
            user=user,
            credential_routes=credential_routes,
            pty=pty,
        )
        return self._then(self._wait_for_change(call), Process)

    def processes(self) -> list[Process]:
        """The background processes, oldest first, with those that have lately ended."""
        found = self._wait(self._inner.processes())
        return self._then(found, lambda natives: [Process(native) for native in natives])

    def process(self, process_id: str) -> Process:
        """A new handle on a background process. It reads from the oldest output still kept."""
        return self._then(self._wait(self._inner.process(process_id)), Process)

    def forward(self, port: int, *, host_port: int | None = None, shared: bool = False) -> Forward:
        """Shows a port of the sandbox's loopback on the host's 127.0.0.1, by default a free one.

        Other users of the host are refused, unless it is `shared`.
        """
        call = self._inner.forward(port, host_port=host_port, shared=shared)
        return self._then(self._wait(call), Forward)

    def grant(self, member: str, *, sudo: bool = False) -> Member:
        """Makes a member a driver. With `sudo` they may name another `user`, root included."""
        return self._wait_for_change(self._inner.grant(member, sudo=sudo))

    def revoke(self, member: str) -> None:
        """Takes a grant back, and ends what that member started. It can be repeated."""
        return self._wait_for_change(self._inner.revoke(member))

    def members(self) -> list[Member]:
        """The drivers, in the order of their grants. The owner is not among them."""
        return self._wait(self._inner.members())

    def read_file(
        self,
        path: Text,
        *,
        offset: int = 0,
        length: int | None = None,
        max_bytes: Size | None = None,
        user: str | None = None,
    ) -> bytes:
        """A file's contents, or at most `length` bytes from `offset` on.

        More than `max_bytes`, by default 256 MiB, is `too_large`.
        """
        call = self._inner.read_file(
            path, offset=offset, length=length, max_bytes=max_bytes, user=user
        )
        return self._wait(call)

    def read_text(self, path: Text) -> str:
        """A file's contents, which must be UTF-8. Line ends are left as they are."""
        return self._wait(self._inner.read_text(path))

    def write_file(
        self, path: Text, data: Data, *, mode: int | None = None, user: str | None = None
    ) -> None:
        """Writes a whole file, or nothing. It makes the parents, and keeps an existing mode."""
        return self._wait_for_change(self._inner.write_file(path, data, mode=mode, user=user))

    def remove(self, path: Text, *, recursive: bool = False) -> None:
        """Removes a file, a link or a folder, which must be empty unless `recursive`."""
        return self._wait_for_change(self._inner.remove(path, recursive=recursive))

    def list_dir(self, path: Text = ".") -> list[FileInfo]:
        """The entries of a folder, sorted by name."""
        return self._wait(self._inner.list_dir(path))

    def stat(self, path: Text) -> FileInfo:
        """What is at `path`. A link is not followed."""
        return self._wait(self._inner.stat(path))

    def upload(self, host_path: Text, path: Text, *, user: str | None = None) -> TransferReport:
        """Copies a file or a tree of the host to exactly `path` inside."""
        return self._wait_for_change(self._inner.upload(host_path, path, user=user))

    def download(
        self,
        path: Text,
        host_path: Text,
        *,
        overwrite: bool = False,
        max_bytes: Size | None = None,
        user: str | None = None,
    ) -> TransferReport:
        """Copies a file or a tree to exactly `host_path`, even after the sandbox has expired.

        A file replaces any that is there. Unless `overwrite`, a tree that would replace the host's
        own changes is a `conflict`. More than `max_bytes`, by default 16 GiB, is `too_large`.
        """
        call = self._inner.download(
            path, host_path, overwrite=overwrite, max_bytes=max_bytes, user=user
        )
        return self._wait_for_change(call)

    def diff(
        self,
        since: Snapshot | str | None = None,
        *,
        paths: Iterable[Text] = (),
        ignored: bool = False,
    ) -> Diff:
        """What has changed in the workspace, through every fork and snapshot, or `since` one.

        Untracked files that git would ignore are only named, unless `ignored`. It also works after
        the expiry. With `paths` it looks only at those files and folders, and has no branches.
        """
        compared = self._wait(self._inner.diff(since, paths=paths, ignored=ignored))
        return self._then(compared, lambda found: Diff(found, self._state_dir))

    def sync(self, *, merge: bool = False) -> SyncReport:
        """Brings the source repo's edits and commits into the sandbox, wholly or not at all.

        The diff's base moves with them. With `merge`, a text file that both sides have changed is
        merged three ways.

        Raises:
            ConflictError: Both sides have changed a file, or with `merge` the same lines of one.
        """
        return self._wait_for_change(self._inner.sync(merge=merge))

    def fetch(self, dir: Text | None = None) -> ApplyReport:
        """Brings the sandbox's branches to `refs/remotes/sandboxer/NAME/`, and no file.

        `dir` is a clone, by default the repo that the sandbox was created on. It also works after
        a stop or the expiry.
        """
        return self._wait_for_change(self._inner.fetch(dir))

    def snapshot(
        self, label: str | None = None, *, kind: str | None = None, replace: bool = False
    ) -> Snapshot:
        """Saves the sandbox's files, even after the expiry. Its processes are paused meanwhile.

        Args:
            label: 1 to 64 of `A-Za-z0-9._-`, not starting with `.` or `-`.
            kind: The default is the backend's own where it has one, else `filesystem`.
            replace: Takes the label from any snapshot that has it, which stays under its id.
        """
        return self._wait_for_change(self._inner.snapshot(label=label, kind=kind, replace=replace))

    def rollback(self, snapshot: Snapshot | str) -> Snapshot:
        """Returns the sandbox's files to a snapshot, and ends every process.

        The result is a snapshot of what was replaced. The sandbox keeps the last three of those.
        """
        return self._wait_for_change(self._inner.rollback(snapshot))

    def rollback_to_start(self) -> Snapshot:
        """Undoes all that `diff` shows, and ends every process. It needs no snapshot.

        In an image on `namespace`, all other files return to how they were at the start too.
        As with `rollback`, the result is a snapshot of what was replaced.
        """
        return self._wait_for_change(self._inner.rollback_to_start())

    def commit(self, name: str) -> Image:
        """Saves its whole filesystem as an image. It takes an image on `namespace`."""
        return self._wait_for_change(self._inner.commit(name))

    def fork(
        self, *, name: str | None = None, identity: Identity | None = None, detach: bool = False
    ) -> Sandbox:
        """A new sandbox with this one's files and profile, and by default its identity.

        Leaving a `with` block on it destroys it.
        """
        call = self._inner.fork(identity, name=name, detach=detach)
        return self._adopt(call, self._state_dir, identity or self._identity)

    @classmethod
    def _adopt(cls, call: Creation, state_dir: Path, identity: Identity | None) -> Sandbox:
        """Waits for a new sandbox, and destroys it if one of its warnings is raised as an error."""
        native, warnings = cls._wait(call)
        try:
            warn(warnings)
        except BaseException:
            cls._wait(native.destroy())
            raise
        return cls._wrap(native, state_dir, identity, created=True)
