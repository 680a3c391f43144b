"""A sandbox as the backend of a LangChain deep agent: ``backend=SandboxerBackend(sandbox)``.

It needs the extra ``sandboxer-py[deepagents]``.
"""

from __future__ import annotations

import time

from deepagents.backends import CompositeBackend
from deepagents.backends.protocol import ExecuteResponse, FileDownloadResponse, FileUploadResponse
from deepagents.backends.sandbox import BaseSandbox

from . import Sandbox, SandboxerError, errors
from ._tasks import MODELS_MISTAKES, exit_code, notes

__all__ = ["SandboxerBackend"]

_INVALID_PATH = "invalid_path"
_FILE_ERRORS = {
    "file_not_found": "file_not_found",
    "permission_denied": "permission_denied",
    "is_a_directory": "is_directory",
    "not_a_directory": _INVALID_PATH,
    "not_a_file": _INVALID_PATH,
    "invalid_request": _INVALID_PATH,
}


def _for_the_model(error: SandboxerError) -> str:
    """Raises an error that is about the sandbox, and not about the file."""
    if error.code not in (*_FILE_ERRORS, "too_large", "no_space", "io"):
        raise error
    return _FILE_ERRORS.get(error.code, str(error))


class _Backend(BaseSandbox):
    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox = sandbox

    @property
    def id(self) -> str:
        return self.sandbox.id

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        """Runs `command` with ``sh``. The timeout is the profile's unless one is given."""
        while True:
            try:
                argv = ["sh", "-c", command]
                result = self.sandbox.exec(argv, timeout=timeout or None, merge_stderr=True)
            except errors.BusyError:
                # An agent runs tools side by side, whatever the sandbox's profile says.
                time.sleep(0.01)
                continue
            except MODELS_MISTAKES as error:
                return ExecuteResponse(output=str(error), exit_code=126)
            output = result.stdout_text + notes(result)
            return ExecuteResponse(output, exit_code(result), truncated=result.truncated)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return [self._upload(path, contents) for path, contents in files]

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return [self._download(path) for path in paths]

    def _upload(self, path: str, contents: bytes) -> FileUploadResponse:
        if not path.startswith("/"):
            return FileUploadResponse(path, error=_INVALID_PATH)
        try:
            self.sandbox.write_file(path, contents)
        except SandboxerError as error:
            return FileUploadResponse(path, error=_for_the_model(error))
        return FileUploadResponse(path)

    def _download(self, path: str) -> FileDownloadResponse:
        if not path.startswith("/"):
            return FileDownloadResponse(path, error=_INVALID_PATH)
        try:
            return FileDownloadResponse(path, self.sandbox.read_file(path))
        except SandboxerError as error:
            return FileDownloadResponse(path, error=_for_the_model(error))


class SandboxerBackend(_Backend, CompositeBackend):
    """The agent's view of `sandbox`, which stays yours to destroy."""

    def __init__(self, sandbox: Sandbox) -> None:
        _Backend.__init__(self, sandbox)
        # Large results are otherwise kept at the root, where only root in an image can write.
        # Only a composite backend is asked for another place.
        CompositeBackend.__init__(self, _Backend(sandbox), routes={}, artifacts_root="/tmp")
