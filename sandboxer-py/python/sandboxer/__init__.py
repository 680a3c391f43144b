"""Stateful, isolated places for AI agents to run commands.

For example::

    with sandboxer.Sandbox.create(repo="my-project") as sandbox:
        sandbox.write_file("hello.py", "print(6 * 7)")
        print(sandbox.exec(["python3", "hello.py"], timeout=10).stdout_text)
"""

from . import _native, errors, frames, records
from ._async_broker import AsyncBroker
from ._async_sandbox import AsyncSandbox
from ._broker import Broker
from ._diff import Diff
from ._group import AsyncGroup, Group
from ._process import AsyncProcess, Chunk, Forward, Process
from ._sandbox import Sandbox
from ._shell import AsyncShell, Shell
from .errors import SandboxerError, SandboxerWarning
from .records import (
    ExecResult,
    FileInfo,
    Identity,
    Image,
    Snapshot,
    Status,
    build_reachability_report,
)

__version__ = _native.VERSION

__all__ = [
    "AsyncBroker",
    "AsyncGroup",
    "AsyncProcess",
    "AsyncSandbox",
    "AsyncShell",
    "Broker",
    "Chunk",
    "Diff",
    "ExecResult",
    "FileInfo",
    "Forward",
    "Group",
    "Identity",
    "Image",
    "Process",
    "Sandbox",
    "SandboxerError",
    "SandboxerWarning",
    "Shell",
    "Snapshot",
    "Status",
    "build_reachability_report",
    "errors",
    "frames",
    "records",
]
