"""Fuzzes frames, the handshake and the core behind them. test_fuzz.py runs the same checks, seeded.

pip install atheris
python -m tests.server.fuzz_protocol -max_total_time=120
"""

import contextlib
import importlib
import logging
import math
import sys
import tempfile
from pathlib import Path

from pgproto import messages as m
from pgproto.errors import ProtocolError
from pgproto.framing import PREAMBLE, Decoder, encode
from pgproto.shape import Bounds
from pgserver.core.quota import JOB_WEIGHT
from tests.proto.examples import EXAMPLES
from tests.support.core import World

_HELLO = PREAMBLE + encode(1, m.Hello("job", b"S" * 16))
SEEDS = [_HELLO + encode(2, example) for example in EXAMPLES]


class Sink:
    def deliver(self, request_id, message):
        pass


def check_stream(data):
    """Any bytes on a connection are served or are a ProtocolError, and leave state that loads."""
    world, peer, decoder = World(), Sink(), Decoder(2**20, Bounds(8, 200))
    with contextlib.suppress(ProtocolError):
        for piece in (data[: len(data) // 2], data[len(data) // 2 :]):
            decoder.feed(piece)
            while (frame := decoder.next_frame()) or decoder.working:
                if frame:
                    world.daemon.receive(peer, frame, world.now)
                    world.flush()
    world.wait(100)
    world.restart()


def check_session(data):
    """Well-formed requests in any order, from clients that come and go, with restarts between them."""
    dice = iter(data)

    def pick(*choices):
        return choices[next(dice, 0) % len(choices)]

    def step():
        signature = {"operation": pick("barrier", "send")}
        return m.Step(
            pick("", "lane"), pick(0, 1, None), signature, "", pick(0.0, 9.0), pick("0-1", "1", "", "7")
        )

    def request(client):
        formed = [call.reply for call in calls.get(client, ()) if isinstance(call.reply, m.Formed)]
        generation = formed[-1].generation if formed else 0
        scope, key = pick(None, m.Scope(generation)), pick("a", "b")
        size = pick(2, 2, 1, 3)
        rank = pick(0, 1, None, None, 2)
        least = size if rank is not None else pick(1, size)
        join = m.Join("g", client.endpoint, least, size, rank, 0.5, pick(5.0, math.inf), pick(None, "r", "s"))
        return pick(
            lambda: join,
            lambda: join,
            lambda: m.Regroup(generation),
            lambda: m.Arrive(
                generation, "", pick(0, 1), pick("0-1", "0-2", "0", ""), None, pick(True, False)
            ),
            lambda: m.Fault(
                generation,
                pick("peer", "timeout", "mismatch", "transport"),
                "",
                pick(step(), None),
                pick(None, 0, 1, 9),
                pick(step(), None),
            ),
            lambda: m.Report(
                generation, [step()], [step()], pick([], ["lane"], [""]), pick(0, 99), None, {"": 2}
            ),
            lambda: pick(
                m.Pace(generation, pick(0.5, math.inf), 0.0, pick(0.0, math.inf)),
                m.Trace("job", "g", "0-9", pick(5, -1)),
                m.Stop("host", "why", pick([], [0, 1, 2]), [m.Exit(pick(0, 1, 2), "how")]),
            ),
            lambda: m.Gone(pick(*world.clients).session),
            lambda: pick(
                m.Explain(), m.Status("job"), m.Status(), m.Members(generation), m.Lookup(generation, 1)
            ),
            lambda: m.Set({key: b"1"}, pick(None, 1.0), pick(True, False), scope),
            lambda: pick(m.Get(["a", key], True, scope), m.Pop(key, scope), m.Barrier(key, size, scope)),
            lambda: pick(m.Push(key, b"v", pick(None, 0), scope), m.Add(key, 1, scope), m.Delete(key, scope)),
            lambda: pick(m.Watch(0, key, scope), m.Poll(0, pick(0, 1, 2), scope), m.Unwatch(0, scope)),
            lambda: m.Withdraw(pick(*client.pending, 0)),
            lambda: pick(m.Goodbye(), m.Goodbye(), m.Goodbye("why"), m.DeleteJob("job")),
        )()

    world, calls = World(max_waiters=3), {}
    clients = [world.client(liveness=liveness) for liveness in (10.0, 60.0, math.inf)]
    for choice in dice:
        seat = choice % 3
        client, action = clients[seat], choice // 3 % 16
        if action == 0:
            world.restart()
        elif action == 1:
            world.wait(pick(0.1, 1.0, 3.0, 15.0))
        elif client.link is None:
            if not isinstance(client.connect().greeting, m.Welcome):
                clients[seat] = world.client()
        elif action == 2:
            client.disconnect()
        elif isinstance(message := request(client), m.Report | m.Gone | m.Withdraw):
            client.notify(message)
        else:
            calls.setdefault(client, []).append(client.start(message))
    quotas = [job.quota for job in world.daemon.jobs.values()]
    world.client("").value(m.DeleteJob("job"))
    world.wait(30)
    world.commit()
    assert all(quota.total == JOB_WEIGHT and not quota.reports for quota in quotas)
    assert len(world.records) == 3, "only the daemon, the admin's session and its reply may stay"


def check(data):
    (check_stream if data.startswith(PREAMBLE[:1]) else check_session)(data)


def main():
    import atheris

    logging.disable()
    for name in [name for name in sys.modules if name.startswith(("pgproto", "pgserver", "tests."))]:
        del sys.modules[name]  # to be imported again, with coverage
    with atheris.instrument_imports(include=["pgproto", "pgserver"]):
        instrumented = importlib.import_module("tests.server.fuzz_protocol")
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate([*SEEDS, bytes(range(256))]):
            Path(corpus, str(number)).write_bytes(seed)
        atheris.Setup([*sys.argv, "-max_len=600", corpus], instrumented.check)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
