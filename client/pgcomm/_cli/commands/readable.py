"""Tables, counts and times for people to read."""

from collections.abc import Sequence

from pgproto.text import duration, printable


def table(rows: Sequence[Sequence[str]], indent: str = "") -> list[str]:
    """One line for each row, safe for a terminal whatever the cells hold."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def span(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return duration(max(0.0, round(seconds, 3)))
