"""What the adapters share: a profile that behaves as Docker does, and results as there."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from . import ExecResult, errors

Tables = Mapping[str, Any]

# A solver's tools and its harness's own services run side by side.
_SIDE_BY_SIDE = {"exec": {"max_concurrent": 64, "when_busy": "wait"}}
# A harness has its own time limits, and a sandbox still ends with it.
_AS_DOCKER = {
    "ttl": "7d",
    "max_ttl": "7d",
    "exec": {"timeout": "7d", "deny_env": [], "max_output": "256MiB", "max_background": 256},
}
INTERNET = {"network": {"mode": "internet"}}

MODELS_MISTAKES = (
    errors.InvalidRequestError,
    errors.TooLargeError,
    FileNotFoundError,
    NotADirectoryError,
    PermissionError,
)
"""Why a command cannot start, if that is for the model to hear of. Any other error ends its run."""


def as_docker(profile: str | None, *more: Tables | None, default: Tables | None = None) -> Tables:
    """The overrides for a task's sandbox. A profile that is named takes the place of `default`."""
    merged: Tables = _SIDE_BY_SIDE
    for tables in (*([_AS_DOCKER, default] if profile is None else []), *more):
        merged = _merge(merged, tables or {})
    return merged


def _merge(base: Tables, change: Tables) -> Tables:
    def merged(old: Any, new: Any) -> Any:
        return _merge(old, new) if isinstance(old, Mapping) and isinstance(new, Mapping) else new

    return {**base, **{key: merged(base.get(key), value) for key, value in change.items()}}


@contextmanager
def compose_files(*parts: Tables | Path) -> Iterator[list[Path]]:
    """The paths of compose files, of which some are first written."""
    with tempfile.TemporaryDirectory(prefix="sandboxer-") as folder:

        def written(number: int, document: Tables) -> Path:
            path = Path(folder, f"{number}.yaml")
            path.write_text(json.dumps(document, ensure_ascii=False), encoding="utf-8")
            return path

        yield [it if isinstance(it, Path) else written(n, it) for n, it in enumerate(parts)]


def literal(text: object) -> str:
    """Text for a compose file, in which no variable is replaced."""
    return str(text).replace("$", "$$")


def exit_code(result: ExecResult) -> int:
    """The code that a shell would give. The sandbox's own end is no result of the command's."""
    if result.outcome == "expired":
        raise errors.ExpiredError("the sandbox expired while the command ran")
    if result.exit_code is not None:
        return result.exit_code
    return 124 if result.outcome == "timed_out" else 128 + (result.signal or 9)


def notes(result: ExecResult) -> str:
    """A line for each cause of a failure that the command itself could not tell the model of."""
    was_killed = result.outcome in ("timed_out", "out_of_memory", "out_of_disk")
    lines = [f"the command was killed: {result.outcome}"] if was_killed else []
    # A cut is marked where it is.
    reached = (limit for limit in result.limits_reached if limit != "max_output")
    lines += [f"the sandbox reached its limit: {limit}" for limit in reached]
    lines += result.network_refusals
    return "".join(f"\n[{line}]" for line in lines)
