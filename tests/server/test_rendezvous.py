"""Groups in the daemon's core, with no sockets and a made-up clock."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from pgproto import messages as m
from pgproto.framing import Frame
from pgproto.layout import from_blocks
from tests.support import core


class World(core.World):
    """With processes that do only what the test says, and a record of all that they were sent."""

    def __init__(self):
        self.transcript = []
        self._pids = itertools.count(100)
        super().__init__()

    def process(self, machine=None):
        return Process(self, next(self._pids), machine)

    def fixed(self, size):
        processes = [self.process().join(rank=rank, size=size) for rank in range(size)]
        assert all(process.formed for process in processes)
        return processes


class Process:
    """Answers inquiries while it is `awake`, and otherwise does only what the test says."""

    def __init__(self, world, pid, machine):
        self.world, self.pid, self.awake = world, pid, True
        self.endpoint = m.Endpoint("host", pid, b"%16d" % pid, "127.0.0.1", pid, machine)
        self.report = m.Report()
        self.inbox, self.instance, self.connected = [], None, False
        self._ids = itertools.count(1)
        self.connect()

    def connect(self):
        self.connected = True
        self.send(m.Hello("job", self.endpoint.listener, instance=self.instance))
        self.instance = self.last(m.Welcome).instance

    def disconnect(self):
        self.connected = False
        self.world.daemon.disconnected(self, self.world.now)
        self.world.wait(0)

    def send(self, message, notice=False):
        self.world.daemon.receive(self, Frame(0 if notice else next(self._ids), message), self.world.now)
        self.world.flush()
        return self

    def deliver(self, request_id, message):
        self.world.transcript.append((self.pid, request_id, message))
        self.connected &= message is not None
        self.inbox.append(message)
        if isinstance(message, m.Inquire) and self.awake:
            self.report.inquiry, self.report.generation = (
                message.inquiry,
                self.formed and self.formed.generation,
            )
            self.send(self.report, notice=True)

    def join(self, rank=None, size=None, least=None, **more):
        return self.send(m.Join("world", self.endpoint, least or size, size, rank, **more))

    def regroup(self):
        return self.send(m.Regroup(self.formed.generation))

    def arrive(self, seq, commit=False):
        return self.send(
            m.Arrive(self.formed.generation, "", seq, f"0-{self.formed.size - 1}", commit=commit)
        )

    def last(self, kind):
        return next((message for message in reversed(self.inbox) if isinstance(message, kind)), None)

    @property
    def formed(self):
        return self.last(m.Formed)


def test_an_elastic_group_settles_after_the_last_arrival_and_seats_neighbours_together():
    world = World()
    processes = []
    for machine in "abab":
        processes.append(world.process(machine).join(size=8, least=2))
        world.wait(0.9)
    assert not any(process.formed for process in processes)
    world.wait(0.2)
    assert [process.formed.rank for process in processes] == [0, 2, 1, 3]
    assert from_blocks(processes[0].formed.layout) == [0, 0, 1, 1]


def test_a_disconnect_before_the_group_forms_withdraws_the_arrival():
    world = World()
    world.process().join(rank=0, size=2).disconnect()
    second = world.process().join(rank=1, size=2)
    assert not second.formed
    assert world.process().join(rank=0, size=2).formed and second.formed


def test_a_disconnect_alone_is_no_death_until_a_peer_finds_the_listener_closed():
    world = World()
    first, second = world.fixed(2)
    first.send(m.Gone(second.endpoint.listener), notice=True)
    second.disconnect()
    world.wait(30)
    assert first.last(m.Probe).endpoint == second.endpoint and not first.last(m.Ended)
    first.send(m.Gone(second.endpoint.listener), notice=True)
    assert (first.last(m.Ended).ranks, first.last(m.Ended).pid) == ("1", second.pid)
    second.connect()
    assert second.last(m.Ended).cause == "expelled"


def test_a_disconnected_holder_has_a_grace_to_come_back():
    world = World()
    _, holder = world.fixed(2)
    holder.disconnect()
    claimant = world.process().join(rank=1, size=2)
    world.wait(1.5)
    holder.connect()
    world.wait(0.1)
    assert claimant.last(m.Refused).code == "join" and not holder.last(m.Ended)


def test_a_holder_that_does_not_answer_loses_its_rank():
    world = World()
    survivor, holder = world.fixed(2)
    holder.awake = False
    claimant = world.process().join(rank=1, size=2)
    world.wait(2.1)
    assert (holder.last(m.Ended).cause, survivor.last(m.Ended).ranks) == ("expelled", "1")
    survivor.regroup()
    assert (claimant.formed.generation, claimant.formed.newcomers) == (1, "1")


def test_different_runs_never_share_a_generation():
    world = World()
    ghost = world.process().join(rank=0, size=3, run_id="old")
    fits_any = world.process().join(rank=1, size=3)
    newer = world.process().join(rank=2, size=3, run_id="new")
    world.wait(0.1)
    assert "run id 'new'" in newer.last(m.Refused).message
    assert world.process().join(rank=2, size=3, run_id="old").formed and ghost.formed and fits_any.formed


def test_a_link_fault_blames_nobody_only_once_the_peer_has_answered():
    step = m.Step("", 4, {"operation": "all_reduce"}, "a.py:1", 0.0, "0-1")
    for alive, cause in [(True, "transport"), (False, "peer")]:
        world = World()
        first, second = world.fixed(2)
        second.awake = alive
        world.wait(30)
        first.send(m.Fault(0, "transport", "closed", step, peer=1))
        world.wait(31)
        assert (first.last(m.Ended).cause, first.last(m.Ended).ranks) == (cause, "" if alive else "1")


def test_newcomers_count_as_waiting_only_while_there_is_room():
    world = World()
    members = [world.process().join(size=3, least=2) for _ in range(2)]
    world.wait(2)
    for _ in range(5):
        world.process().join(size=3, least=2)
    for member in members:
        member.arrive(0, commit=True)
    assert [member.last(m.Committed) for member in members] == [m.Committed(commits=1, waiting=1)] * 2


ACTIONS = st.tuples(
    st.sampled_from(
        ["join", "join", "regroup", "regroup", "commit", "commit", "cut", "kill", "leave", "wait"]
    ),
    st.integers(0, 11),
)


def play(actions, elastic):
    world, processes = World(), []
    for action, number in actions:
        live = [process for process in processes if process.connected]
        process = live[number % len(live)] if live else None
        if action == "join" or process is None:
            terms = {"least": 2} if elastic else {"rank": number % 3}
            processes.append(world.process().join(size=3, **terms))
        elif action == "wait":
            world.wait(number / 3)
        elif action == "leave":
            process.send(m.Goodbye())
        elif action in ("cut", "kill"):
            process.disconnect()
            for peer in live if action == "kill" else ():
                if peer.connected:
                    peer.send(m.Gone(process.endpoint.listener), notice=True)
            if action == "cut":
                process.connect()
        else:
            for each in live[: 1 + number] if action == "regroup" else live:
                if each.formed and each.connected:
                    each.regroup() if action == "regroup" else each.arrive(0, commit=True)
    for process in processes:
        if process.connected:
            process.send(m.Goodbye())
    world.wait(2000)
    return world


@given(st.lists(ACTIONS, min_size=30, max_size=80), st.booleans())
def test_generations_never_overlap_and_nothing_is_left(actions, elastic):
    world = play(actions, elastic)
    seats, current = {}, {}  # generation -> rank -> pid; pid -> the generation that it believes to be live
    for pid, _, message in world.transcript:
        if isinstance(message, m.Formed):
            assert seats.setdefault(message.generation, {}).setdefault(message.rank, pid) == pid
            current[pid] = message.generation
        elif isinstance(message, m.Committed):
            assert current[pid] == max(seats)
    assert all(sorted(ranks) == list(range(len(ranks))) and len(ranks) >= 2 for ranks in seats.values())
    assert not world.daemon.sessions and not any(job.groups for job in world.daemon.jobs.values())
    assert play(actions, elastic).transcript == world.transcript
