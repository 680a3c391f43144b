"""SVG charts: times as dots on a logarithmic axis, and rates as bars."""

from math import log10
from typing import NamedTuple

WIDTH, LEFT, RIGHT, TOP, STEP = 720, 210, 660, 44, 26
LEAST, MOST = 0.3, 400.0
OURS, THEIRS = "#0b6bcb", "#6b7280"


class Row(NamedTuple):
    name: str
    p50: float
    p99: float


def _x(ms: float) -> int:
    return round(LEFT + (RIGHT - LEFT) * log10(ms / LEAST) / log10(MOST / LEAST))


def draw(rows: list[Row]) -> str:
    """A dot at each p50, and a line to its p99."""
    bottom = TOP + STEP * len(rows)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{bottom + 30}" '
        'font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="12" y="24" font-weight="bold">One warm exec from Python: '
        "the dot is p50, and the line reaches p99</text>",
    ]
    for ms in (1, 10, 100):
        parts += [
            f'<path d="M{_x(ms)} {TOP - 6}V{bottom}" stroke="#e5e7eb"/>',
            f'<text x="{_x(ms)}" y="{bottom + 18}" text-anchor="middle">{ms} ms</text>',
        ]
    for index, (name, p50, p99) in enumerate(sorted(rows, key=lambda row: row.p50)):
        y, colour = TOP + STEP * index + 10, OURS if name.startswith("sandboxer") else THEIRS
        parts += [
            f'<text x="{LEFT - 8}" y="{y + 4}" text-anchor="end" fill="{colour}">{name}</text>',
            f'<path d="M{_x(p50)} {y}H{_x(p99)}" stroke="{colour}" stroke-width="2"/>',
            f'<circle cx="{_x(p50)}" cy="{y}" r="5" fill="{colour}"/>',
            f'<text x="{_x(p99) + 10}" y="{y + 4}" fill="{colour}">{p50:.3g} ms</text>',
        ]
    return "\n".join([*parts, "</svg>", ""])


def draw_bars(title: str, rates: dict[str, float]) -> str:
    left, step = 110, 34
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" '
        f'height="{TOP + step * len(rates) + 4}" font-family="sans-serif" font-size="14">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="12" y="24" font-weight="bold">{title}</text>',
    ]
    for index, (name, rate) in enumerate(sorted(rates.items(), key=lambda item: -item[1])):
        y, colour = TOP + step * index, OURS if name == "sandboxer" else THEIRS
        length = round((RIGHT - left) * rate / max(rates.values()))
        parts += [
            f'<text x="{left - 8}" y="{y + 17}" text-anchor="end" fill="{colour}">{name}</text>',
            f'<rect x="{left}" y="{y}" width="{length}" height="24" fill="{colour}"/>',
            f'<text x="{left + length + 8}" y="{y + 17}" fill="{colour}">{rate:.3g}</text>',
        ]
    return "\n".join([*parts, "</svg>", ""])
