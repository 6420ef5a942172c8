"""The communication patterns. Each adds one member's part to a schedule."""

import itertools
from collections.abc import Sequence

from pgcomm._backends.host.reductions import Reduction
from pgcomm._backends.host.schedule import (
    BEHIND,
    NOTHING,
    THEIRS_FIRST,
    Schedule,
    Span,
    contribute,
    copy,
    fold,
    receive,
    send,
)
from pgcomm._backends.host.topology import Team, Tree

CHUNK = 256 * 1024  # what a pipeline passes on at a time
SCRATCH = 8 * 2**20  # the most that a pattern copies aside at a time

# A block for each member of a team: listed, or as one span that `split` would divide.
Blocks = Span | list[Span]


def report_up(s: Schedule, tree: Tree) -> None:
    """The root hears from everybody. Data that it then sends out tells each rank that they all agree."""
    s.in_turn(*(receive(child, NOTHING) for child in tree.children))
    if tree.parent is not None:
        s.in_turn(send(tree.parent, NOTHING))


def doubling_all_reduce(s: Schedule, team: Team, source: Span, target: Span, kernel: str) -> None:
    """log N rounds, each with all the data. Both ranks of a pair compute the same expression."""
    members, index = team.members, team.index
    core = 1 << team.size.bit_length() - 1
    if index >= core:  # beyond the largest power of two, a partner stands in
        s.in_turn(contribute(members[index - core], source), receive(members[index - core], target))
        return
    guest = members[index + core] if index + core < team.size else None
    if guest is not None:
        s.in_turn(fold(guest, source, target, kernel))
        source = target
    for bit in range(core.bit_length() - 1):
        partner, order = members[index ^ 1 << bit], THEIRS_FIRST if index >> bit & 1 else 0
        s.together([contribute(partner, source)], [fold(partner, source, target, kernel, BEHIND | order)])
        source = target
    if guest is not None:
        s.in_turn(send(guest, target))


def ring_reduce_scatter(s: Schedule, team: Team, blocks: Sequence[Span], out: Span, how: Reduction) -> None:
    """`out` gets the partial result of everybody's block for this member. The blocks are only read."""
    longest = max(block.length for block in blocks)
    passing, wide = s.scratch(longest, how.partial), s.scratch(longest, how.partial)
    partial = how.widened(s, blocks[team.index - 1], passing)
    for back in range(2, team.size + 1):
        ours = how.widened(s, blocks[team.index - back], wide)
        result = out if back == team.size else passing.cut(0, ours.length)
        s.together([contribute(team.at(1), partial)], [fold(team.at(-1), ours, result, how.kernel, BEHIND)])
        partial = result


def ring_all_gather(s: Schedule, team: Team, blocks: Sequence[Span]) -> None:
    """Each member has its own block filled, and gets the others. They may differ in size."""
    for back in range(team.size - 1):
        s.together(
            [send(team.at(1), blocks[team.index - back])],
            [receive(team.at(-1), blocks[team.index - back - 1])],
        )


def direct_reduce_scatter(s: Schedule, team: Team, blocks: Sequence[Span], out: Span, how: Reduction) -> None:
    """As the ring, in one round and with a link to each member."""
    index, distances = team.index, range(1, team.size)
    blocks = [how.widened(s, block) for block in blocks]
    s.together(
        *([contribute(team.at(each), blocks[(index + each) % team.size])] for each in distances),
        (fold(team.at(-each), out if each > 1 else blocks[index], out, how.kernel) for each in distances),
    )


def direct_all_gather(s: Schedule, team: Team, blocks: Sequence[Span]) -> None:
    """As the ring, in one round. The peers may read this member's block in any order."""
    index, distances = team.index, range(1, team.size)
    s.together(
        *([send(team.at(each), blocks[index])] for each in distances),
        *([receive(team.at(-each), blocks[index - each])] for each in distances),
    )


def halving_reduce_scatter(s: Schedule, team: Team, data: Span, kernel: str) -> Span:
    """The bytes of a ring in log N rounds, for any N: `doubling_all_gather` backwards.

    Returns this member's block of `data`, which then has the reduction. The rest of `data` is spoiled.
    """
    for distance, count in reversed(_doublings(team.size)):
        s.together(
            (contribute(team.at(distance), piece) for piece in _arc(data, team, distance, count)),
            (fold(team.at(-distance), piece, piece, kernel) for piece in _arc(data, team, 0, count)),
        )
    return _arc(data, team, 0, 1)[0]


def halving_reduce_rows(s: Schedule, team: Team, rows: Span, target: Span, how: Reduction) -> None:
    """`target` gets the reduction of everybody's row for this member. The rows are only read."""
    # Copied aside with this member's first, the rows of a round are always in one piece.
    members, index, size = team.members, team.index, team.size
    turned = Team([*members[index:], *members[:index]], members[index])
    for piece in s.pieces(target.length, SCRATCH // (size * how.partial.size)):
        sums = s.scratch(size * piece.length, how.partial)
        if piece.length == target.length:
            _copy_all(s, _arc(rows, team, 0, size), sums)
        else:
            _copy_all(s, [row.cut(*piece) for row in _arc(rows.split(size), team, 0, size)], sums)
        how.finish(s, halving_reduce_scatter(s, turned, sums, how.kernel), target.cut(*piece))


def doubling_all_gather(s: Schedule, team: Team, blocks: Blocks) -> None:
    """What `ring_all_gather` does, with as many bytes, in log N rounds for any N."""
    for distance, count in _doublings(team.size):
        s.together(
            (send(team.at(-distance), piece) for piece in _arc(blocks, team, 0, count)),
            (receive(team.at(distance), piece) for piece in _arc(blocks, team, distance, count)),
        )


def bruck_all_gather(s: Schedule, team: Team, source: Span, blocks: Blocks) -> None:
    """The same with one message in each round, by way of a copy that starts at this member's own block."""

    def length(offset: int, count: int) -> int:
        return sum(piece.length for piece in _arc(blocks, team, offset, count))

    held = s.scratch(length(0, team.size))
    s.in_turn(copy(source, held.cut(0, source.length)))
    for distance, count in _doublings(team.size):
        s.together(
            [send(team.at(-distance), held.cut(0, length(0, count)))],
            [receive(team.at(distance), held.cut(length(0, distance), length(distance, count)))],
        )
    pieces = _arc(blocks, team, 0, team.size)
    s.in_turn(*map(copy, _cut_like(held, pieces), pieces))


def _doublings(size: int) -> list[tuple[int, int]]:
    """For each round of a gathering: how many blocks a member has, and how many more it gets."""
    return [(1 << bit, min(1 << bit, size - (1 << bit))) for bit in range((size - 1).bit_length())]


def _arc(blocks: Blocks, team: Team, offset: int, count: int) -> list[Span]:
    """`count` blocks round the ring, from `offset` places after this member's, in the fewest pieces."""
    size = team.size
    first = (team.index + offset) % size
    end = first + count
    runs = [(first, end)] if end <= size else [(first, size), (0, end - size)]
    if isinstance(blocks, list):
        return [block for start, stop in runs for block in blocks[start:stop]]
    return [blocks.blocks(start, stop, size) for start, stop in runs]


def _cut_like(whole: Span, pieces: Sequence[Span]) -> list[Span]:
    starts = itertools.accumulate((piece.length for piece in pieces), initial=0)
    return [whole.cut(start, piece.length) for start, piece in zip(starts, pieces, strict=False)]


def _copy_all(s: Schedule, pieces: Sequence[Span], whole: Span) -> None:
    s.in_turn(*map(copy, pieces, _cut_like(whole, pieces)))


def direct_all_to_all(s: Schedule, team: Team, sources: Sequence[Span], targets: Sequence[Span]) -> None:
    """One round: no send waits for a receive."""
    index, distances = team.index, range(1, team.size)
    s.together(
        (send(team.at(each), sources[(index + each) % team.size]) for each in distances),
        (receive(team.at(-each), targets[index - each]) for each in distances),
        [copy(sources[index], targets[index])],
    )


def bruck_all_to_all(s: Schedule, team: Team, sources: Span, targets: Span) -> None:
    """log N rounds and links: a row that must go d places on makes one hop for each bit of d."""
    size = team.size
    held, leaving, arriving = (s.scratch(sources.length) for _ in range(3))
    _copy_all(s, _arc(sources, team, 0, size), held)
    for bit, _ in _doublings(size):
        hopping = [held.blocks(first, min(first + bit, size), size) for first in range(bit, size, 2 * bit)]
        length = sum(piece.length for piece in hopping)
        _copy_all(s, hopping, leaving)
        s.together(
            [send(team.at(bit), leaving.cut(0, length))], [receive(team.at(-bit), arriving.cut(0, length))]
        )
        s.in_turn(*map(copy, _cut_like(arriving, hopping), hopping))
    rows = targets.split(size)
    s.in_turn(*(copy(row, rows[team.index - distance]) for distance, row in enumerate(held.split(size))))


def direct_broadcast(s: Schedule, team: Team, root: int, arrays: Sequence[Span]) -> None:
    """On one host, each member then reads the arrays from the root's memory, all at the same time."""
    if team.at(0) == root:
        s.together(*([send(peer, data) for data in arrays] for peer in team.members if peer != root))
    else:
        s.in_turn(*(receive(root, data) for data in arrays))


def tree_broadcast(s: Schedule, tree: Tree, data: Span) -> None:
    """In pieces: each is on its way to the children while the next one comes in."""
    for piece in s.pieces(data.length, CHUNK // data.number.size):
        if tree.parent is not None:
            s.in_turn(receive(tree.parent, data.cut(*piece)))
        s.in_turn(*(contribute(child, data.cut(*piece)) for child in reversed(tree.children)))


def packed_broadcast(s: Schedule, tree: Tree, arrays: Sequence[Span]) -> None:
    """Large arrays go as they are, and neighbours that fit in a chunk go together."""
    runs: list[list[Span]] = [[]]
    room, packed = CHUNK, s.scratch(CHUNK)
    for data in arrays:
        if runs[-1] and data.length > room:
            runs.append([])
            room = CHUNK
        runs[-1].append(data)
        room -= data.length
    for run in runs:
        whole = run[0] if len(run) == 1 else packed.cut(0, sum(data.length for data in run))
        if len(run) > 1 and tree.parent is None:
            _copy_all(s, run, whole)
        tree_broadcast(s, tree, whole)
        if len(run) > 1 and tree.parent is not None:
            s.in_turn(*map(copy, _cut_like(whole, run), run))


def tree_reduce(s: Schedule, tree: Tree, source: Span, out: Span, kernel: str) -> Span:
    """Returns where this member's partial result is: `out`, unless it has no children."""
    for child in tree.children:
        s.in_turn(fold(child, source, out, kernel))
        source = out
    if tree.parent is not None:
        s.in_turn(contribute(tree.parent, source))
    return source
