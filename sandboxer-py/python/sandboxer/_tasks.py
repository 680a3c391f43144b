"""What an adapter adds to a command's output, where its harness has no field for it."""

from __future__ import annotations

from .records import ExecResult

_KILLED = ("timed_out", "out_of_memory", "out_of_disk", "expired")


def notes(result: ExecResult) -> str:
    """A line for each cause of a failure that the command itself could not tell the model of."""
    lines = [f"the command was killed: {result.outcome}"] if result.outcome in _KILLED else []
    # A cut is marked where it is.
    reached = (limit for limit in result.limits_reached if limit != "max_output")
    lines += [f"the sandbox reached its limit: {limit}" for limit in reached]
    lines += result.network_refusals
    return "".join(f"\n[{line}]" for line in lines)
