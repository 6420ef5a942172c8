"""The communication patterns, over flat contiguous arrays.

Every message carries the operation's stamp, and a rank that meets a wrong one stops. So a rank that
finishes a pattern in which it hears from everybody, directly or not, knows that they all agree.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from pgcomm._backends.host.reductions import Fold
from pgcomm._backends.host.staging import copy
from pgcomm._backends.host.topology import Team, Tree
from pgcomm._backends.host.transfer import NOTHING, absorb, combine, contribute, move, receive, send
from pgcomm._base.arrays import HostArray
from pgcomm._runtime.steps import Steps, together
from pgcomm._transport.link import CHUNK
from pgcomm._transport.wire import Wire

SCRATCH = 8 * 2**20  # the most that a pattern copies aside at a time
_BURST = 16  # messages between pauses, when none of them has to wait

# A block for each member of a team: listed, or as one flat array that `split` would divide.
Blocks = HostArray | list[HostArray]


def spans(count: int, step: int) -> list[slice]:
    """Consecutive slices over `count` elements; one even if there are none."""
    return [slice(start, start + step) for start in range(0, count or 1, step)]


def split(data: HostArray, parts: int) -> list[HostArray]:
    size = data.size
    return [data[size * part // parts : size * (part + 1) // parts] for part in range(parts)]


def report_up(wire: Wire, tree: Tree) -> Steps[None]:
    """The root hears from everybody. Data that it then sends out tells each rank that they all agree."""
    for child in tree.children:
        yield from receive(wire, child, NOTHING)
    if tree.parent is not None:
        yield from send(wire, tree.parent, NOTHING)


def doubling_all_reduce(
    wire: Wire, team: Team, source: HostArray, target: HostArray, fold: Fold
) -> Steps[None]:
    """log N rounds, each with all the data. Both ranks of a pair compute the same expression."""
    members, index = team.members, team.index
    core = 1 << team.size.bit_length() - 1
    if index >= core:  # beyond the largest power of two, a partner stands in
        yield from contribute(wire, members[index - core], source, fold)
        yield from receive(wire, members[index - core], target)
        return
    guest = members[index + core] if index + core < team.size else None
    if guest is not None:
        yield from absorb(wire, guest, source, target, fold)
        source = target
    bit = 1
    while bit < core:
        partner = members[index ^ bit]
        yield from combine(wire, partner, source, partner, source, target, fold, not index & bit)
        source = target
        bit *= 2
    if guest is not None:
        yield from send(wire, guest, target)


def ring_reduce_scatter(
    wire: Wire, team: Team, blocks: Sequence[HostArray], target: HostArray, fold: Fold
) -> Steps[None]:
    """`target` gets the reduction of everybody's block for this member. The blocks are only read."""
    following, preceding = team.at(1), team.at(-1)
    partial = blocks[team.index - 1]
    scratch = np.empty(max(map(len, blocks)), target.dtype) if team.size > 2 else target
    for back in range(2, team.size + 1):
        ours = blocks[team.index - back]
        out = target if back == team.size else scratch[: ours.size]
        yield from combine(wire, following, partial, preceding, ours, out, fold)
        partial = out


def ring_all_gather(wire: Wire, team: Team, blocks: Sequence[HostArray]) -> Steps[None]:
    """Each member has its own block filled, and gets the others. They may differ in size."""
    following, preceding = team.at(1), team.at(-1)
    for back in range(team.size - 1):
        yield from move(wire, following, blocks[team.index - back], preceding, blocks[team.index - back - 1])


def direct_reduce_scatter(
    wire: Wire, team: Team, blocks: Sequence[HostArray], target: HostArray, fold: Fold
) -> Steps[None]:
    """As the ring, in one round and with a link to each member."""
    index, distances = team.index, range(1, team.size)
    return _duplex(
        (contribute(wire, team.at(each), blocks[(index + each) % team.size], fold) for each in distances),
        (
            absorb(wire, team.at(-each), target if each > 1 else blocks[index], target, fold)
            for each in distances
        ),
    )


def direct_all_gather(wire: Wire, team: Team, blocks: Sequence[HostArray]) -> Steps[None]:
    """As the ring, in one round. The peers may borrow this member's block in any order."""
    index, distances = team.index, range(1, team.size)
    sends = [send(wire, team.at(each), blocks[index]) for each in distances]
    return together(sends + [receive(wire, team.at(-each), blocks[index - each]) for each in distances])


def halving_reduce_scatter(wire: Wire, team: Team, data: HostArray, fold: Fold) -> Steps[HostArray]:
    """The bytes of a ring in log N rounds, for any N: `doubling_all_gather` backwards.

    Returns this member's block of `data`, which then has the reduction. The rest of `data` is spoiled.
    """
    for distance, count in reversed(_doublings(team.size)):
        to, origin = team.at(distance), team.at(-distance)
        theirs, ours = _arc(data, team, distance, count), _arc(data, team, 0, count)
        if len(theirs) == len(ours) == 1:
            yield from combine(wire, to, theirs[0], origin, ours[0], ours[0], fold)
        else:
            yield from _duplex(
                (contribute(wire, to, piece, fold) for piece in theirs),
                (absorb(wire, origin, piece, piece, fold) for piece in ours),
            )
    return _arc(data, team, 0, 1)[0]


def halving_reduce_rows(
    wire: Wire, team: Team, rows: HostArray, target: HostArray, fold: Fold
) -> Steps[None]:
    """`target` gets the reduction of everybody's row for this member. The rows are only read."""
    # Copied aside with this member's first, the rows of a round are always in one piece.
    members, index = team.members, team.index
    turned = Team([*members[index:], *members[:index]], members[index])
    step = max(SCRATCH // (team.size * rows.itemsize), 1)
    scratch = np.empty(team.size * min(step, target.size), rows.dtype)
    for span in spans(target.size, step):
        columns = rows[:, span]
        sums = scratch[: columns.size].reshape(columns.shape)
        yield from copy(columns[index:], sums[: team.size - index])
        yield from copy(columns[:index], sums[team.size - index :])
        own = yield from halving_reduce_scatter(wire, turned, sums.ravel(), fold)
        yield from copy(own, target[span])


def doubling_all_gather(wire: Wire, team: Team, blocks: Blocks) -> Steps[None]:
    """What `ring_all_gather` does, with as many bytes, in log N rounds for any N."""
    for distance, count in _doublings(team.size):
        to, origin = team.at(-distance), team.at(distance)
        ours, theirs = _arc(blocks, team, 0, count), _arc(blocks, team, distance, count)
        if len(ours) == len(theirs) == 1:
            yield from move(wire, to, ours[0], origin, theirs[0])
        else:
            yield from _duplex(
                (send(wire, to, piece) for piece in ours), (receive(wire, origin, piece) for piece in theirs)
            )


def _doublings(size: int) -> list[tuple[int, int]]:
    """For each round of a gathering: how many blocks a member has, and how many more it gets."""
    return [(1 << bit, min(1 << bit, size - (1 << bit))) for bit in range((size - 1).bit_length())]


def _arc(blocks: Blocks, team: Team, offset: int, count: int) -> list[HostArray]:
    """`count` blocks round the ring, from `offset` places after this member's, in the fewest pieces."""
    size = team.size
    first = (team.index + offset) % size
    end = first + count
    runs = [(first, end)] if end <= size else [(first, size), (0, end - size)]
    if isinstance(blocks, list):
        return [block for start, stop in runs for block in blocks[start:stop]]
    return [blocks[blocks.size * start // size : blocks.size * stop // size] for start, stop in runs]


def _duplex(sends: Iterable[Steps[None]], receives: Iterable[Steps[None]]) -> Steps[None]:
    """Each series in its order, and neither waits for the other."""
    return together([_in_turn(sends), _in_turn(receives)])


def _in_turn(transfers: Iterable[Steps[None]]) -> Steps[None]:
    for number, transfer in enumerate(transfers, start=1):
        yield from transfer
        if not number % _BURST:
            yield


def bruck_all_gather(wire: Wire, team: Team, source: HostArray, rows: HostArray) -> Steps[None]:
    """log N rounds for any N. `rows` has one row for each member."""
    held = np.empty_like(rows)  # starts at this member's own
    held[0] = source
    count = 1
    while count < team.size:
        moved = min(count, team.size - count)
        yield from move(
            wire, team.at(-count), held[:moved].ravel(), team.at(count), held[count:][:moved].ravel()
        )
        count += moved
    rows[team.index :] = held[: team.size - team.index]
    rows[: team.index] = held[team.size - team.index :]


def pairwise_all_to_all(
    wire: Wire, team: Team, sources: Sequence[HostArray], targets: Sequence[HostArray]
) -> Steps[None]:
    for distance in range(1, team.size):
        data = sources[(team.index + distance) % team.size]
        yield from move(wire, team.at(distance), data, team.at(-distance), targets[team.index - distance])
    yield from copy(sources[team.index], targets[team.index])


def direct_all_to_all(
    wire: Wire, team: Team, sources: Sequence[HostArray], targets: Sequence[HostArray]
) -> Steps[None]:
    """The messages of `pairwise_all_to_all` in one round: no send waits for an earlier receive."""
    index, distances = team.index, range(1, team.size)
    yield from _duplex(
        (send(wire, team.at(distance), sources[(index + distance) % team.size]) for distance in distances),
        (receive(wire, team.at(-distance), targets[index - distance]) for distance in distances),
    )
    yield from copy(sources[index], targets[index])


def bruck_all_to_all(wire: Wire, team: Team, sources: HostArray, targets: HostArray) -> Steps[None]:
    """log N rounds and links: a row that must go d places on makes one hop for each bit of d."""
    distances = np.arange(team.size)
    held = sources[(team.index + distances) % team.size]
    bit = 1
    while bit < team.size:
        hopping = distances & bit != 0
        leaving = held[hopping]
        arriving = np.empty_like(leaving)
        yield from move(wire, team.at(bit), leaving.ravel(), team.at(-bit), arriving.ravel())
        held[hopping] = arriving
        bit *= 2
    targets[(team.index - distances) % team.size] = held


def tree_broadcast(wire: Wire, tree: Tree, data: HostArray) -> Steps[None]:
    """In pieces: each goes on to the children while the next one comes in."""
    parent, children = tree
    step = CHUNK // data.itemsize
    piece = data[:step]
    if parent is not None:
        yield from receive(wire, parent, piece)
    for start in range(step, data.size, step):
        following = data[start : start + step]
        yield from move(wire, children[-1] if children else None, piece, parent, following)
        for child in reversed(children[:-1]):
            yield from send(wire, child, piece)
        piece = following
    for child in reversed(children):
        yield from send(wire, child, piece)


def tree_reduce(
    wire: Wire, tree: Tree, source: HostArray, target: HostArray | None, fold: Fold
) -> Steps[None]:
    """The root's `target` gets the result. Elsewhere it is scratch, and may be None."""
    step = CHUNK // source.itemsize
    scratch = np.empty(min(step, source.size), source.dtype) if target is None else target
    for span in spans(source.size, step):
        partial = source[span]
        out = scratch[: partial.size] if target is None else target[span]
        for child in tree.children:
            yield from absorb(wire, child, partial, out, fold)
            partial = out
        if tree.parent is not None:
            yield from contribute(wire, tree.parent, partial, fold)
        elif not tree.children:
            out[...] = partial
            yield
