"""What calls return. Each record is frozen, pickles, and has `to_dict()` for its JSON form."""

from __future__ import annotations

import base64
from dataclasses import dataclass, field
from datetime import datetime, timedelta, timezone
from typing import Any

from . import _native
from ._record import Record
from .errors import CommandFailedError, SandboxerError

__all__ = [
    "ApplyReport",
    "AuditEntry",
    "Branch",
    "Change",
    "Diagnosis",
    "Enforced",
    "ExecResult",
    "Execution",
    "FileInfo",
    "GcFailure",
    "GcReport",
    "GroupStatus",
    "Identity",
    "Image",
    "Limits",
    "Member",
    "ProcessInfo",
    "Reachability",
    "ReachabilityReport",
    "Snapshot",
    "Spared",
    "Status",
    "SyncReport",
    "TransferReport",
    "build_reachability_report",
]


@dataclass(frozen=True, repr=False)
class Identity(Record):
    """What a sandbox is bound to. Each part is any text of up to 256 bytes.

    Every request that reaches inside must repeat all four. It stops mix-ups, and is no secret.
    """

    actor: str = "user"
    project: str = "default"
    session_id: str | None = None
    run_id: str | None = None

    def _fields(self) -> dict[str, Any]:
        return dict(vars(self))


@dataclass(frozen=True, repr=False)
class ExecResult(Record):
    """The end of a command that started.

    Attributes:
        outcome: `exited`, `signaled`, `timed_out`, `out_of_memory`, `out_of_disk`, `expired` or
            `cancelled`.
        exit_code: Its exit code, if it exited.
        signal: The signal, if it was signaled.
        stdout: All of stdout, or the first and the last half of `max_output`, with the line
            `[... N bytes truncated ...]` between them.
        stderr: The same of stderr.
        stdout_total: How many bytes it wrote to stdout.
        stderr_total: How many bytes it wrote to stderr.
        truncated: Whether any bytes of either were not kept.
        duration: How long it ran, in seconds.
        limits_reached: What it ran into: a `max_output` that you did not choose; and if it failed,
            `pids`, `shm` or `disk`.
        network_refusals: If it failed: the last few connections that the sandbox was refused
            meanwhile, each with its fix.
    """

    outcome: str
    exit_code: int | None
    signal: int | None
    stdout: bytes
    stderr: bytes
    stdout_total: int
    stderr_total: int
    truncated: bool
    duration: float
    limits_reached: list[str] = field(default_factory=list)
    network_refusals: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether it exited with 0."""
        return self.exit_code == 0

    @property
    def stdout_text(self) -> str:
        """`stdout` as text: lossy, and with any cut marked."""
        return _native.output_text(self.stdout, self.stdout_total)

    @property
    def stderr_text(self) -> str:
        """`stderr` as text: lossy, and with any cut marked."""
        return _native.output_text(self.stderr, self.stderr_total)

    def check(self) -> ExecResult:
        """Returns this result if it is `ok`, and whole or cut to a `max_output` that you chose.

        Raises:
            CommandFailedError: It is not.
        """
        if self.ok and "max_output" not in self.limits_reached:
            return self
        said = self.stderr_text or self.stdout_text
        ending = (self.outcome, self.exit_code, self.signal)
        error = CommandFailedError(
            _native.failure(*ending, self.limits_reached, self.network_refusals, said)
        )
        error.result = self
        raise error

    def to_dict(self) -> dict[str, Any]:
        """The JSON form, in which output is text, with base64 beside any that is not exact."""
        fields = super().to_dict()
        for name, text in (("stdout", self.stdout_text), ("stderr", self.stderr_text)):
            if text.encode() != fields[name]:
                fields[f"{name}_base64"] = base64.b64encode(fields[name]).decode()
            fields[name] = text
        return fields

    def __repr__(self) -> str:
        def brief(data: bytes) -> str:
            return repr(data) if len(data) <= 80 else f"{data[:80]!r}..."

        number = self.signal if self.exit_code is None else self.exit_code
        end = self.outcome if number is None else f"{self.outcome} {number}"
        output = f"stdout={brief(self.stdout)} stderr={brief(self.stderr)}"
        return f"<ExecResult {end} after {self.duration:.3f}s {output}>"


@dataclass(frozen=True, repr=False)
class FileInfo(Record):
    """What is at a path inside.

    Attributes:
        name: The last part of the path. A byte that is not UTF-8 is a lone surrogate, as in `os`.
        kind: `file`, `directory`, `symlink` or `other`.
        size: In bytes.
        mode: The permission bits.
        modified_at: When its contents last changed.
    """

    name: str
    kind: str
    size: int
    mode: int
    modified_at: datetime

    @classmethod
    def _from_parts(cls, name: bytes, kind: str, size: int, mode: int, micros: int) -> FileInfo:
        epoch = datetime.fromtimestamp(0, timezone.utc)
        # The workload chooses the time, and `datetime` starts at the year 1.
        since = max(
            timedelta(microseconds=micros), datetime.min.replace(tzinfo=timezone.utc) - epoch
        )
        return cls(name.decode("utf-8", "surrogateescape"), kind, size, mode, epoch + since)


@dataclass(frozen=True, repr=False)
class TransferReport(Record):
    """What an upload or a download moved, and what it left out."""

    files: int
    bytes: int
    omitted: list[str]
    withheld: list[str] = field(default_factory=list)


@dataclass(frozen=True, repr=False)
class Change(Record):
    """A file or a link that differs from the base.

    Attributes:
        path: Relative to the workspace. A byte that is not UTF-8 is a lone surrogate, as in `os`.
        kind: `added`, `modified` or `deleted`.
    """

    path: str
    kind: str


@dataclass(frozen=True, repr=False)
class Branch(Record):
    """A branch that was made or moved inside.

    Attributes:
        name: A detached `HEAD`, the latest `stash` and `tags/NAME` count as branches.
        commit: The id of its last commit.
        repository: Its repository's top, relative to the workspace: `.`, unless that is nested.
    """

    name: str
    commit: str
    repository: str


@dataclass(frozen=True, repr=False, kw_only=True)
class ApplyReport(Record):
    """What an `apply`, a `fetch` or an `undo` did, or would do.

    Attributes:
        changes: What was written or deleted in `folder`.
        merged: The files in which both sides' changes were merged.
        refs: The refs that now hold the sandbox's commits.
        omitted: What stayed behind: all that the diff omits, and the `.git` of each repository
            whose commits could not be brought.
        kept: For an `undo`: a folder that holds, for a week, what it replaced or deleted.
    """

    folder: str
    changes: list[Change]
    merged: list[str]
    refs: list[str]
    omitted: list[str]
    kept: str | None = None


@dataclass(frozen=True, repr=False, kw_only=True)
class SyncReport(Record):
    """What a `sync` did.

    Attributes:
        changes: What was written or deleted in the workspace.
        merged: The files in which both sides' changes were merged.
        refs: The refs inside that now hold the source's commits.
        omitted: What has changed in the source and was not brought: what git ignores or cannot be
            read, and the `.git` of each repository whose commits could not be brought.
        withheld: The credentials that were left out, as they are from the first copy.
    """

    changes: list[Change]
    merged: list[str]
    refs: list[str]
    omitted: list[str]
    withheld: list[str]


@dataclass(frozen=True, repr=False, kw_only=True)
class Snapshot(Record):
    """The files of a sandbox as of one moment. Calls take it, its id or its label.

    Attributes:
        project: The project that its label belongs to.
        automatic: Whether a rollback took it, of what it replaced.
        kind: `filesystem`, `workspace`, `podman`, `docker` or `multipass`.
        size: The bytes in its files, or in all layers of its image.
        sandbox_id: The sandbox that it was taken of.
        omits: What it leaves out: pipes, sockets, devices, and what could not be read.
        withheld: The credentials that an export left out: files, and variables as `env.NAME`.
    """

    snapshot_id: str
    label: str | None
    project: str | None = None
    automatic: bool
    kind: str
    size: int
    created_at: datetime
    sandbox_id: str
    omits: list[str]
    withheld: list[str] = field(default_factory=list)
    backend: str | None = None


@dataclass(frozen=True, repr=False, kw_only=True)
class Image(Record):
    """An image in the state directory. Any of its names finds it, and so does its digest.

    Attributes:
        size: The bytes in the files of its layers.
        added_at: When it was pulled, imported or committed.
        omits: The devices and sockets, and the files' extended attributes, that a sandbox lacks.
        withheld: The credentials that an export left out.
    """

    digest: str
    names: list[str]
    size: int
    added_at: datetime
    omits: list[str]
    withheld: list[str] = field(default_factory=list)


@dataclass(frozen=True, repr=False, kw_only=True)
class ProcessInfo(Record):
    """A background process, as of when its handle was made.

    Attributes:
        argv: The first 4 KiB of its command.
        pid: As the sandbox sees it.
        member: Who started it, unless the owner did.
        pty: The rows and columns of its terminal, if it has one.
    """

    process_id: str
    argv: list[str]
    pid: int
    member: str | None
    pty: list[int] | None
    running: bool


@dataclass(frozen=True, repr=False, kw_only=True)
class Member(Record):
    """A driver. `user` is their own account, where the backend has accounts."""

    name: str
    sudo: bool
    user: str | None


@dataclass(frozen=True, repr=False, kw_only=True)
class Reachability(Record):
    """Where a sandbox is. Which fields are set depends on the backend."""

    pid: int | None = None
    workspace_dir: str | None = None
    engine: str | None = None
    name: str | None = None
    ssh: str | None = None
    remote_dir: str | None = None
    ssh_command: str | None = None
    tunnel: object = None


@dataclass(frozen=True, repr=False, kw_only=True)
class Execution(Record):
    """How commands get to a sandbox: `mode` is `owner-mediated` or `ssh`."""

    mode: str
    owner_exec: bool


@dataclass(frozen=True, repr=False, kw_only=True)
class Limits(Record):
    """Limits on a whole sandbox. Sizes are in bytes."""

    memory: int | None = None
    cpus: float | None = None
    pids: int | None = None
    disk: int | None = None
    shm: int | None = None
    min_free_disk: int | None = None


@dataclass(frozen=True, repr=False, kw_only=True)
class Enforced(Record):
    """What really holds in a sandbox.

    Attributes:
        allow: The entries of `network.allow` that are in force.
        proxy_only: Whether only programs that use `http_proxy` and `https_proxy` reach the network.
        polled: Those of `memory` and `cpus` that no cgroup holds. The guest holds them by polling.
    """

    isolation: str
    network: str
    allow: list[str] = field(default_factory=list)
    proxy_only: bool = False
    seccomp: bool
    guest_protected: bool
    limits: Limits
    polled: list[str] = field(default_factory=list)
    ids: str | None = None
    image: str | None = None


@dataclass(frozen=True, repr=False, kw_only=True)
class Status(Record):
    """A sandbox, as of one moment.

    Attributes:
        group: The id of its group, if it is a service of one.
        service: Its name in that group.
        working_dir: For a service: where its command starts. Unlike `workdir`, it may be `/`.
        state: `provisioning`, `ready`, `expired`, `stopped`, `failed` or `destroyed`.
        reason: Why it is in that state, such as `creator_exited`.
        unclean_stop: After a resume: how it had ended, such as `guest_killed`, if that was no clean
            stop. Its last writes may then be missing or cut short.
        repo: The folder of this host that it, or its first ancestor, was created on.
        parent: The sandbox that it was forked from, or whose snapshot it was created from.
        expires_at: When it stops by itself. It has none until it is ready.
        workdir: Where commands start, inside.
        warnings: What will not work inside, each with its fix.
        withheld: The credentials that were left out of the copy of the repo.
        host: The machine that it runs on, if that is another one which shares the state directory.
    """

    sandbox_id: str
    name: str | None = None
    group: str | None = None
    service: str | None = None
    working_dir: str | None = None
    state: str
    reason: str | None = None
    unclean_stop: str | None = None
    repo: str | None = None
    parent: str | None = None
    profile: str
    backend: str
    identity: Identity
    created_at: datetime
    expires_at: datetime | None
    workdir: str
    reachability: Reachability
    execution: Execution
    enforced: Enforced
    warnings: list[str]
    withheld: list[str]
    host: str | None = None


@dataclass(frozen=True, repr=False, kw_only=True)
class GroupStatus(Record):
    """A group, as of one moment.

    Attributes:
        services: In the order of the compose file.
        warnings: What is not as the compose file has it.
    """

    group_id: str
    name: str | None = None
    services: list[Status]
    warnings: list[str]


@dataclass(frozen=True, repr=False, kw_only=True)
class ReachabilityReport(Record):
    """The part of a `Status` that says how to reach the sandbox."""

    sandbox_id: str
    state: str
    reachability: Reachability
    execution: Execution


def build_reachability_report(status: Status) -> ReachabilityReport:
    """Picks from `status` what a harness needs in order to reach the sandbox."""
    return ReachabilityReport(
        sandbox_id=status.sandbox_id,
        state=status.state,
        reachability=status.reachability,
        execution=status.execution,
    )


@dataclass(frozen=True, repr=False, kw_only=True)
class AuditEntry(Record):
    """A request and how it ended. It never holds a variable's value, stdin or file contents.

    Attributes:
        op: The name of the method, `setup`, `egress` for a connection through the proxy, or
            `missed` for requests that a full disk kept out of the log.
        identity: The one that the request gave. An operator's request has none.
        outcome: `ok`, a command's outcome, an error's code, or `unfinished`.
        missed: How many requests were served, up to this time, with no room to log them.
    """

    time: datetime
    op: str
    identity: Identity | None = None
    member: str | None = None
    argv: list[str] = field(default_factory=list)
    cwd: str | None = None
    env_names: list[str] = field(default_factory=list)
    credential_routes: list[str] = field(default_factory=list)
    user: str | None = None
    path: str | None = None
    host_path: str | None = None
    snapshot: str | None = None
    process_id: str | None = None
    grantee: str | None = None
    sudo: bool | None = None
    port: int | None = None
    destination: str | None = None
    hint: str | None = None
    network: str | None = None
    allow: list[str] | None = None
    deny: list[str] = field(default_factory=list)
    ttl: float | None = None
    outcome: str
    exit_code: int | None = None
    signal: int | None = None
    duration: float | None = None
    missed: int | None = None


@dataclass(frozen=True, repr=False, kw_only=True)
class Diagnosis(Record):
    """Whether a backend works on this host. If not, `error` has the cause and the fix."""

    backend: str
    ok: bool
    error: SandboxerError | None = None
    warnings: list[str] = field(default_factory=list)
    capabilities: list[str]


@dataclass(frozen=True, repr=False, kw_only=True)
class GcFailure(Record):
    """A sandbox that `gc` could not remove, and why."""

    sandbox_id: str
    error: SandboxerError


@dataclass(frozen=True, repr=False, kw_only=True)
class Spared(Record):
    """A sandbox that `gc` left, since its changes were never applied, pulled or snapshotted."""

    sandbox_id: str
    size: int


@dataclass(frozen=True, repr=False, kw_only=True)
class GcReport(Record):
    """The ids of the sandboxes that `gc` removed, or that it would."""

    removed: list[str]
    spared: list[Spared]
    failed: list[GcFailure]
    unchecked: list[str] = field(default_factory=list)
    dry_run: bool
