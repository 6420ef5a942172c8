"""From what the ranks have reported to words and blame. Pure functions."""

from collections.abc import Iterable, Mapping, Sequence

from pgproto import messages as m
from pgproto import text
from pgproto.errors import Cause
from pgproto.pulse import LONGEST_PERIOD
from pgproto.schema import Ranks
from pgproto.text import name_ranks, parse_ranges, printable, ranges
from pgserver.core.member import Member, Outline

Place = tuple[str, int | None]  # a lane and a sequence number in it
SHOWN = 4  # ranks or cases spelled out in one message


def title(step: m.Step) -> str:
    return text.title(step.signature, step.seq, step.lane)


def steps_at(members: Sequence[Member], place: Place) -> dict[int, m.Step]:
    """What each rank that got there called at `place`."""
    return {
        rank: step
        for rank, member in enumerate(members)
        for step in (*member.report.history, *member.report.waiting)
        if (step.lane, step.seq) == place
    }


def absent_from(members: Sequence[Member], step: m.Step) -> list[int]:
    """The ranks that `step` needs, and that are not known to have got that far."""
    needed = parse_ranges(step.ranks, len(members))
    if step.seq is None:
        return needed
    return [rank for rank in needed if members[rank].progress.get(step.lane, step.seq - 1) < step.seq]


def whereabouts(members: Sequence[Member], ranks: Sequence[int], gone: Mapping[int, str]) -> str:
    """What the first few of `ranks` were last known to do."""
    sentences = [f"{members[rank]} {gone.get(rank) or _doing(members[rank])}" for rank in ranks[:SHOWN]]
    if len(ranks) > SHOWN:
        sentences.append(f"also absent: {name_ranks(ranks[SHOWN:])}")
    return "; ".join(sentences)


def silence(member: Member, now: float) -> str:
    """What to say of a member that was asked for a report, and gave none."""
    session = member.session
    blocked = session.pulsed >= max(session.heard, now - 2 * LONGEST_PERIOD)
    return "does not answer" + (" (it is alive, but a call holds its GIL)" if blocked else "")


def _doing(member: Member) -> str:
    report = member.report
    if not member.session.connected:
        return "is not connected to the daemon"
    if report.waiting:
        return f"is in {title(report.waiting[0])} at {printable(report.waiting[0].site, 200)}"
    if report.history:
        return f"last finished {title(report.history[-1])} at {printable(report.history[-1].site, 200)}"
    return "has started no operation" if report.inquiry else "does not answer"


def peer_failure(member: Member, reason: str, words: str | None = None) -> m.Ended:
    assert member.rank is not None
    endpoint = member.join.endpoint
    return m.Ended(
        Cause.PEER.value,
        f"{member} {reason}",
        ranks=Ranks(str(member.rank)),
        host=endpoint.host,
        pid=endpoint.pid,
        text=words,
    )


def mismatch(
    members: Sequence[Member], steps: Mapping[int, m.Step], ignore: Iterable[str] = ()
) -> m.Ended | None:
    """The disagreement among `steps`, by rank, if there is one."""
    steps = {rank: step for rank, step in steps.items() if type(step) is not Outline}
    fields = dict.fromkeys(name for step in steps.values() for name in step.signature if name not in ignore)
    for field in fields:
        parties: dict[str, list[int]] = {}
        for rank, step in sorted(steps.items()):
            parties.setdefault(step.signature.get(field, "None"), []).append(rank)
        if len(parties) > 1:
            break
    else:
        return None
    ordered = sorted(parties.items(), key=lambda party: -len(party[1]))
    tie = len(ordered[0][1]) == len(ordered[1][1])
    lines = [f"ranks disagree on the {printable(field, 40)} of {title(steps[ordered[0][1][0]])}:"]
    for value, ranks in ordered[: 2 * SHOWN]:
        who = members[ranks[0]] if len(ranks) == 1 else name_ranks(ranks)
        sites = sorted({printable(steps[rank].site, 200) for rank in ranks})
        verb = "called" if field == "operation" else "passed"
        lines.append(f"  {who} {verb} {printable(value, 300)} at {', '.join(sites[:SHOWN])}")
    return m.Ended(
        Cause.MISMATCH.value,
        "\n".join(lines),
        ranks=Ranks(ranges(rank for _, ranks in ordered[0 if tie else 1 :] for rank in ranks)),
        differing=field,
        values={value: Ranks(ranges(ranks)) for value, ranks in ordered},
    )


def first_mismatch(members: Sequence[Member], lane: str) -> m.Ended | None:
    """The earliest in `lane`. A rank that caught a refusal has gone on past the cause."""
    by_seq: dict[int, dict[int, m.Step]] = {}
    for rank, member in enumerate(members):
        for step in (*member.report.history, *member.report.waiting):
            if step.lane == lane and step.seq is not None:
                by_seq.setdefault(step.seq, {})[rank] = step
    return next(filter(None, (mismatch(members, by_seq[seq]) for seq in sorted(by_seq))), None)


def differences(members: Sequence[Member]) -> dict[str, dict[str, Ranks]]:
    """The settings that are not the same on all ranks: name -> value -> ranks."""
    first = members[0].join.settings
    names = {name for member in members for name, _ in member.join.settings.items() ^ first.items()}
    found = {}
    for name in sorted(names)[: 4 * SHOWN]:
        parties: dict[str, list[int]] = {}
        for rank, member in enumerate(members):
            parties.setdefault(member.join.settings.get(name, "unset"), []).append(rank)
        found[name] = {value: Ranks(ranges(ranks)) for value, ranks in list(parties.items())[:SHOWN]}
    return found
