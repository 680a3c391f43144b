"""The errors. There is a class for each code, and each derives from `SandboxerError`.

A class with a built-in twin derives from that too, so `except FileNotFoundError` works.
"""

from __future__ import annotations

import errno as _errno
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .records import ExecResult

_classes: dict[str, type[SandboxerError]] = {}


class SandboxerWarning(UserWarning):
    """Something will not work inside a sandbox, or the sandbox has no isolation."""


class SandboxerError(Exception):
    """Any failure of sandboxer.

    Attributes:
        code: A stable word, for a program to branch on.
        message: The cause.
        hint: The fix, where one is known.
    """

    code = "internal"

    def __init_subclass__(cls, code: str | None = None, errno: int | None = None) -> None:
        if code is not None:
            cls.code, _classes[code] = code, cls
        if errno is not None:
            cls.errno = errno  # type: ignore[attr-defined]

    def __init__(self, message: str, hint: str | None = None) -> None:
        super().__init__(message)
        self.message, self.hint = message, hint

    def to_dict(self) -> dict[str, Any]:
        """The error as it is in JSON."""
        return {"code": self.code, "message": self.message, "hint": self.hint}

    def __str__(self) -> str:
        return self.message if self.hint is None else f"{self.message} (hint: {self.hint})"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.message,), self.__dict__


def _from_parts(code: str, message: str, hint: str | None) -> SandboxerError:
    error = _classes.get(code, SandboxerError)(message, hint)
    error.code = code
    return error


class IdentityMismatchError(SandboxerError, code="identity_mismatch"):
    """The request's identity is not the sandbox's."""


class NotGrantedError(SandboxerError, code="not_granted"):
    """The member may not do this."""


class NotReadyError(SandboxerError, code="not_ready"):
    """The sandbox is not yet, or no longer, running."""


class ExpiredError(SandboxerError, code="expired"):
    """The sandbox has passed its expiry."""


class BusyError(SandboxerError, code="busy"):
    """The sandbox is running as many commands as it may."""


class UnsupportedError(SandboxerError, code="unsupported"):
    """The backend or the host cannot do, or cannot enforce, what was asked."""


class CredentialRefusedError(SandboxerError, code="credential_refused"):
    """A route is not in the catalog, or a variable's name looks like a credential's."""


class InvalidRequestError(SandboxerError, ValueError, code="invalid_request"):
    """The request makes no sense."""


class InvalidProfileError(SandboxerError, ValueError, code="invalid_profile"):
    """The profile cannot be found or read, or holds a wrong key or value."""


class TooLargeError(SandboxerError, code="too_large"):
    """A stated limit was passed."""


class AlreadyExistsError(
    SandboxerError, FileExistsError, code="already_exists", errno=_errno.EEXIST
):
    """The name is taken."""


class ConflictError(SandboxerError, code="conflict"):
    """Something changed in the meantime."""


class SandboxNotFoundError(SandboxerError, code="sandbox_not_found"):
    """No sandbox has this id."""


class ImageNotFoundError(SandboxerError, code="image_not_found"):
    """No image has this name, here or in its registry."""


class SnapshotNotFoundError(SandboxerError, code="snapshot_not_found"):
    """No snapshot has this id or label."""


class ProcessNotFoundError(SandboxerError, code="process_not_found"):
    """No background process has this id."""


class UserNotFoundError(SandboxerError, code="user_not_found"):
    """The sandbox has no such account."""


class ProgramNotFoundError(
    SandboxerError, FileNotFoundError, code="program_not_found", errno=_errno.ENOENT
):
    """The command's program, or its interpreter, is not in the sandbox."""


class SandboxFileNotFoundError(
    SandboxerError, FileNotFoundError, code="file_not_found", errno=_errno.ENOENT
):
    """A file or folder does not exist."""


class SandboxPermissionError(
    SandboxerError, PermissionError, code="permission_denied", errno=_errno.EACCES
):
    """A file may not be read, written or run."""


class SandboxIsADirectoryError(
    SandboxerError, IsADirectoryError, code="is_a_directory", errno=_errno.EISDIR
):
    """A folder is where a file was expected."""


class SandboxNotADirectoryError(
    SandboxerError, NotADirectoryError, code="not_a_directory", errno=_errno.ENOTDIR
):
    """A file is where a folder was expected."""


class NotAFileError(SandboxerError, code="not_a_file"):
    """A pipe, a socket or a device is where a file was expected."""


class SetupFailedError(SandboxerError, code="setup_failed"):
    """A command of the profile's `setup` failed."""


class BuildFailedError(SandboxerError, code="build_failed"):
    """A step of a build failed, or its Dockerfile cannot be followed."""


class CommandFailedError(SandboxerError, code="command_failed"):
    """A command did not exit with 0, or its output was cut. Only `ExecResult.check` raises it."""

    result: ExecResult


class WaitTimeoutError(SandboxerError, TimeoutError, code="wait_timeout", errno=_errno.ETIMEDOUT):
    """A wait ran out. What was waited for goes on."""


class NoSpaceError(SandboxerError, OSError, code="no_space", errno=_errno.ENOSPC):
    """A disk or a quota is full."""


class SandboxIOError(SandboxerError, OSError, code="io"):
    """Any other failure to read or write."""


class BackendUnavailableError(SandboxerError, code="backend_unavailable"):
    """The backend cannot work on this host."""


class BackendFailedError(SandboxerError, code="backend_failed"):
    """The backend could work, and this time did not."""


class ConnectionLostError(SandboxerError, ConnectionError, code="connection_lost"):
    """The guest was lost in the middle of a request, which may or may not have run."""


class ResourceExhaustedError(SandboxerError, code="resource_exhausted"):
    """Descriptors, processes or memory ran out."""


class StateCorruptError(SandboxerError, code="state_corrupt"):
    """A file in the state directory is damaged."""


class StateTooNewError(SandboxerError, code="state_too_new"):
    """A file in the state directory was written by a later release."""
