"""Faults at random moments in random operations: no hang, no wrong result and no wrong blame.

CHAOS_FAULTS and CHAOS_SEED make a longer or another run.
"""

import itertools
import os
import random
import signal
import time
from collections import Counter

import pytest

import pgcomm
from tests.support.conformance import conform
from tests.support.daemon import Daemon
from tests.support.network import Network, needs_namespaces
from tests.support.ranks import hear, say, told

FAULTS = int(os.environ.get("CHAOS_FAULTS", "12"))
SEED = int(os.environ.get("CHAOS_SEED", "0"))
PLACEMENT = [1, 1, 2, 3]  # host 0 is the daemon's
KINDS = {
    "kill": 36,
    "two kills": 10,
    "reset": 25,
    "daemon reset": 12,
    "freeze": 8,
    "isolate": 6,
    "partition": 3,
}


async def work(url, terms, seed):
    while True:
        try:
            async with pgcomm.join(url, job="chaos", liveness=3, timeout=600, **terms) as g:
                while True:
                    await work_until_it_ends(g, seed)
                    g = await g.regroup()
        except pgcomm.ExpelledError as error:
            say(error)


async def work_until_it_ends(g, seed):
    commits = g.commits
    try:
        for step in itertools.count():
            await conform(g, [hash((seed, g.generation, step)) % 2**30], largest=2**19)
            if step % 3 == 0:
                asked = told()
                await g.commit()
                commits += 1
                assert g.commits == commits
                if asked:
                    say(hear())
            if step == 0:
                say((g.generation, g.rank))
    except pgcomm.GroupError as error:
        error.commits = commits
        say(error)
        if type(error) is pgcomm.TransportError:
            hear()  # a new generation would fail too until the network is whole


class Job:
    def __init__(self, network, url, spawn, elastic, chance):
        self.network, self.url, self.spawn, self.elastic, self.chance = network, url, spawn, elastic, chance
        self.processes = [self.start(slot) for slot in range(len(PLACEMENT))]
        self.await_generation()

    def start(self, slot):
        size = len(PLACEMENT)
        terms = {"min_size": size, "max_size": size} if self.elastic else {"rank": slot, "size": size}
        process = self.spawn(namespace=self.network.hosts[PLACEMENT[slot]])
        process.start(work, self.url, terms, SEED)
        return process

    def await_generation(self):
        generations, self.ranks = zip(*(process.hear() for process in self.processes), strict=True)
        assert len(set(generations)) == 1 and sorted(self.ranks) == list(range(len(PLACEMENT)))

    def verdict(self, without=()):
        """The one error that all the other processes raise. They agree on the commits too."""
        errors = [process.hear() for slot, process in enumerate(self.processes) if slot not in without]
        assert all(isinstance(error, pgcomm.GroupError) for error in errors), errors
        assert len({(type(error), tuple(error.ranks), error.commits) for error in errors}) == 1, errors
        return errors[0]

    def expect_blame(self, *victims):
        error = self.verdict(without=victims)
        assert type(error) is pgcomm.PeerError, error
        assert (error.ranks, error.pid) in [
            ([self.ranks[slot]], self.processes[slot].pid) for slot in victims
        ]

    def expect_expulsion(self, slot):
        # Cut off from the daemon, it may have given up by itself first. It blames nobody then.
        while type(error := self.processes[slot].hear()) is not pgcomm.ExpelledError:
            assert type(error) is pgcomm.TransportError, error
            self.processes[slot].tell()

    def kill(self, count=1):
        victims = self.chance.sample(range(len(PLACEMENT)), count)
        for slot in victims:
            self.processes[slot].signal(signal.SIGKILL)
        self.expect_blame(*victims)
        for slot in victims:
            self.processes[slot].__exit__()
            self.processes[slot] = self.start(slot)

    def freeze(self):
        slot = self.chance.randrange(len(PLACEMENT))
        self.processes[slot].signal(signal.SIGSTOP)
        self.expect_blame(slot)
        self.processes[slot].signal(signal.SIGCONT)
        self.expect_expulsion(slot)

    def isolate(self):
        slot = self.chance.choice([2, 3])
        host = PLACEMENT[slot]
        self.network.block(host, {0, 1, 2, 3} - {host})
        self.expect_blame(slot)
        self.network.heal(host)
        self.expect_expulsion(slot)

    def separate(self, verdict):
        """Two hosts lose each other, and both still reach the daemon."""
        pair = self.chance.sample([1, 2, 3], 2)
        self.network.block(pair[0], pair[1:], verdict)
        error = self.verdict()
        self.network.heal(pair[0])
        for process in self.processes:
            process.tell()
        assert type(error) is pgcomm.TransportError and error.ranks == [], error
        assert {PLACEMENT[self.ranks.index(end)] for end in error.ends} == set(pair)

    def inject(self, kind):
        if kind == "daemon reset":
            host = self.chance.choice(PLACEMENT)
            self.network.block(host, [0], "reject with tcp reset")
            self.network.heal(host)
            for process in self.processes:
                process.tell("committed")
            assert [process.hear() for process in self.processes] == ["committed"] * len(PLACEMENT)
            return
        {
            "kill": self.kill,
            "two kills": lambda: self.kill(2),
            "freeze": self.freeze,
            "isolate": self.isolate,
            "reset": lambda: self.separate("reject with tcp reset"),
            "partition": lambda: self.separate("drop"),
        }[kind]()
        self.await_generation()


@needs_namespaces
@pytest.mark.timeout(120 + 3 * FAULTS)
def test_chaos(spawn):
    chance = random.Random(SEED)
    kinds = [*KINDS, *chance.choices(list(KINDS), list(KINDS.values()), k=FAULTS)][:FAULTS]
    with Network(4) as network:
        listen = f"{network.ipv4[0]}:0"
        with Daemon("--allow-anonymous", listen=listen, prefix=network.prefix(0)) as daemon:
            job = Job(network, daemon.url, spawn, elastic=SEED % 2, chance=chance)
            for kind in [*kinds, "kill"]:
                time.sleep(chance.uniform(0, 0.05))  # the random moment
                job.inject(kind)
    print(dict(Counter(kinds)))
