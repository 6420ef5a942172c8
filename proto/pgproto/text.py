"""Text that both sides show to people."""

import re
from collections.abc import Iterable, Mapping

_RANGES = re.compile(r"(\d{1,9}(-\d{1,9})?(,\d{1,9}(-\d{1,9})?)*)?", re.ASCII)


def printable(text: str, limit: int = 2000) -> str:
    """Make somebody else's text safe for one line of a log or terminal."""
    if len(text) > limit:
        text = text[:limit] + "..."
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def one_line(text: str) -> str:
    """The same for text of several lines, each of which is a sentence."""
    return printable(". ".join(text.split("\n")))


def ranges(ranks: Iterable[int]) -> str:
    """Write a set of ranks as `0-2,7`."""
    runs: list[list[int]] = []
    for rank in sorted(set(ranks)):
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def is_ranges(text: str) -> bool:
    return _RANGES.fullmatch(text) is not None


def parse_ranges(text: str, size: int) -> list[int]:
    """Read `0-2,7`, keeping the ranks below `size` that come in ascending order."""
    ranks: list[int] = []
    for run in filter(None, text.split(",", size)[:size]):  # there are no more runs than ranks
        first, _, last = run.partition("-")
        floor = ranks[-1] + 1 if ranks else 0
        ranks.extend(range(max(int(first), floor), min(int(last or first) + 1, size)))
    return ranks


def name_ranks(ranks: Iterable[int]) -> str:
    """Write `rank 3` or `ranks 0-2,7`."""
    distinct = set(ranks)
    return f"{'rank' if len(distinct) == 1 else 'ranks'} {printable(ranges(distinct), 200)}"


def title(signature: Mapping[str, str], seq: int | None, lane: str) -> str:
    """Such as `all_reduce #118 'loss' on channel 'metrics'`."""
    words = [signature.get("operation", "an operation")]
    if seq is not None:
        words.append(f"#{seq}")
    if "tag" in signature:
        words.append(f"with tag {signature['tag']}")
    if "label" in signature:
        words.append(signature["label"])
    if lane:
        words.append(f"on {lane}")
    return printable(" ".join(words), 300)


def duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.2g} s"
