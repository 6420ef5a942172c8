"""The communication patterns, over flat contiguous arrays.

Every message carries the operation's stamp, and a rank that meets a wrong one stops. So a rank that
finishes a pattern in which it hears from everybody, directly or not, knows that they all agree.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from pgcomm._arrays import HostArray
from pgcomm._host.reductions import Fold
from pgcomm._host.staging import copy
from pgcomm._host.topology import Team, Tree
from pgcomm._host.transfer import NOTHING, receive, send, transfer
from pgcomm._links.link import CHUNK
from pgcomm._links.wire import Wire
from pgcomm._steps import Steps


def spans(count: int, step: int) -> list[slice]:
    """Consecutive slices over `count` elements; one even if there are none."""
    return [slice(start, start + step) for start in range(0, count or 1, step)]


def split(data: HostArray, parts: int) -> list[HostArray]:
    bounds = [data.size * part // parts for part in range(parts + 1)]
    return [data[start:end] for start, end in itertools.pairwise(bounds)]


def agree(wire: Wire, team: Team) -> Steps[None]:
    """Hear from everybody in log N rounds, moving no data."""
    distance = 1
    while distance < team.size:
        yield from transfer(wire, team.at(distance), NOTHING, team.at(-distance), NOTHING)
        distance *= 2


def doubling_all_reduce(
    wire: Wire, team: Team, source: HostArray, target: HostArray, fold: Fold
) -> Steps[None]:
    """log N rounds, each with all the data. Both ranks of a pair compute the same expression."""
    members, index = team.members, team.index
    core = 1 << team.size.bit_length() - 1
    if index >= core:  # beyond the largest power of two, a partner stands in
        yield from send(wire, members[index - core], source)
        yield from receive(wire, members[index - core], target)
        return
    guest = members[index + core] if index + core < team.size else None
    if guest is not None:
        yield from receive(wire, guest, target, fold, source)
        source = target
    bit = 1
    while bit < core:
        partner = members[index ^ bit]
        yield from transfer(wire, partner, source, partner, target, fold, source, not index & bit)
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
        yield from transfer(wire, following, partial, preceding, out, fold, ours)
        partial = out


def ring_all_gather(wire: Wire, team: Team, blocks: Sequence[HostArray]) -> Steps[None]:
    """Each member has its own block filled, and gets the others. They may differ in size."""
    following, preceding = team.at(1), team.at(-1)
    for back in range(team.size - 1):
        yield from transfer(
            wire, following, blocks[team.index - back], preceding, blocks[team.index - back - 1]
        )


def bruck_all_gather(wire: Wire, team: Team, source: HostArray, rows: HostArray) -> Steps[None]:
    """log N rounds for any N. `rows` has one row for each member."""
    held = np.empty_like(rows)  # starts at this member's own
    held[0] = source
    count = 1
    while count < team.size:
        moved = min(count, team.size - count)
        yield from transfer(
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
        yield from transfer(wire, team.at(distance), data, team.at(-distance), targets[team.index - distance])
    yield from copy(sources[team.index], targets[team.index])


def bruck_all_to_all(wire: Wire, team: Team, sources: HostArray, targets: HostArray) -> Steps[None]:
    """log N rounds and links: a row that must go d places on makes one hop for each bit of d."""
    distances = np.arange(team.size)
    held = sources[(team.index + distances) % team.size]
    bit = 1
    while bit < team.size:
        hopping = distances & bit != 0
        leaving = held[hopping]
        arriving = np.empty_like(leaving)
        yield from transfer(wire, team.at(bit), leaving.ravel(), team.at(-bit), arriving.ravel())
        held[hopping] = arriving
        bit *= 2
    targets[(team.index - distances) % team.size] = held


def tree_broadcast(wire: Wire, tree: Tree, data: HostArray) -> Steps[None]:
    for span in spans(data.size, CHUNK // data.itemsize):
        piece = data[span]
        if tree.parent is not None:
            yield from receive(wire, tree.parent, piece)
        for child in reversed(tree.children):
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
            yield from receive(wire, child, out, fold, partial)
            partial = out
        if tree.parent is not None:
            yield from send(wire, tree.parent, partial)
        elif not tree.children:
            out[...] = partial
            yield
