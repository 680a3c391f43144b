"""A tiny project for the examples to work on. It has a bug on purpose."""


def median(numbers: list[float]) -> float:
    ordered = list(numbers)
    middle = len(ordered) // 2
    return (ordered[middle] + ordered[~middle]) / 2
