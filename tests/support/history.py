"""Records what concurrent clients see while the daemon is disturbed, and checks it against a model.

python -m tests.support.history --kills 200
"""

import argparse
import asyncio
import contextlib
import itertools
import random
import tempfile
from collections import defaultdict
from typing import NamedTuple

import pgcomm
from tests.support.daemon import Restartable
from tests.support.proxy import Proxy

CLIENTS = 4
PATIENCE = 90


class Operation(NamedTuple):
    began: int
    ended: int
    verb: str
    key: str
    arguments: tuple
    result: object


def model(state, verb, arguments):
    """One key (bytes or None) or one queue (a tuple), a step at a time: the new state and the result."""
    match verb, *arguments:
        case "set", value:
            return value, None
        case "compare_set", expected, value:
            return (value, True) if state == expected else (state, False)
        case "append", value:
            return (state or b"") + value, None
        case "add", amount:
            total = int(state or 0) + amount
            return b"%d" % total, total
        case ("delete",):
            return None, state is not None
        case ("peek",):
            return state, state
        case "push", item:
            return (*(state or ()), item), None
        case ("pop",):
            return (state[1:], state[0]) if state else (state, "it would have waited")


def first_impossible(operations):
    """The first operation on one key that no order of them all explains, or None if they are linearizable."""
    events = sorted((time, index) for index, each in enumerate(operations) for time in each[:2])
    running = set()
    worlds = {(None, frozenset())}  # a state, and which of the running operations have taken effect in it
    for _, index in events:
        if index not in running:
            running.add(index)
            continue
        unexplored = list(worlds)
        while unexplored:
            state, done = unexplored.pop()
            for other in running - done if index not in done else ():
                after, result = model(state, operations[other].verb, operations[other].arguments)
                if result == operations[other].result and (world := (after, done | {other})) not in worlds:
                    worlds.add(world)
                    unexplored.append(world)
        running.remove(index)
        worlds = {(state, done - {index}) for state, done in worlds if index in done}
        if not worlds:
            return operations[index]
    return None


class History:
    """`async with History(url)` runs the clients; leaving it stops them and checks what they saw."""

    def __init__(self, url, seed=0, **connect):
        self.operations = []
        self.commits = 0
        self._connect = {"url": url, "job": f"history-{seed}", "timeout": PATIENCE} | connect
        self._chance = random.Random(seed)
        self._clock = itertools.count()
        self._stopping = False

    async def progress(self, operations=30):
        """Wait until the clients have done some more."""
        goal = len(self.operations) + operations
        async with asyncio.timeout(PATIENCE):
            while len(self.operations) < goal:
                await asyncio.sleep(0.002)

    async def __aenter__(self):
        self._running = self._run()
        await self._running.__aenter__()
        return self

    async def __aexit__(self, *exception):
        await self._running.__aexit__(*exception)

    @contextlib.asynccontextmanager
    async def _run(self):
        async with contextlib.AsyncExitStack() as stack:
            stores = [
                await stack.enter_async_context(pgcomm.connect(**self._connect)) for _ in range(CLIENTS)
            ]
            joins = [pgcomm.join(**self._connect, rank=rank, size=2) for rank in range(2)]
            groups = [await stack.enter_async_context(join) for join in joins]
            watch = stores[0].watch("counter")
            await self._record(stores[0], "add", "counter", 1)
            async with asyncio.TaskGroup() as tasks:
                for number, store in enumerate(stores):
                    tasks.create_task(self._work(number, store))
                tasks.create_task(self._commit(groups))
                tasks.create_task(self._meet(stores[:2]))
                yield
                self._stopping = True
            for key in ("counter", "register", "log"):
                await self._record(stores[0], "peek", key)
            with contextlib.suppress(pgcomm.StoreTimeout):
                raise AssertionError(f"an item too many: {await stores[0].pop('queue', timeout=0)}")
            adds = sum(operation.verb == "add" for operation in self.operations)
            async with asyncio.timeout(PATIENCE):
                for count in range(1, adds + 1):
                    assert await anext(watch) == ("counter", b"%d" % count)
        by_key = defaultdict(list)
        for operation in self.operations:
            by_key[operation.key].append(operation)
        for operations in by_key.values():
            assert (impossible := first_impossible(operations)) is None, impossible

    async def _record(self, store, verb, key, *arguments):
        began = next(self._clock)
        result = await getattr(store, verb)(key, *arguments)
        self.operations.append(Operation(began, next(self._clock), verb, key, arguments, result))
        return result

    async def _work(self, number, store):
        last_seen = None
        for step in itertools.takewhile(lambda _: not self._stopping, itertools.count()):
            unique = b"%d.%d " % (number, step)
            verb, key, *arguments = self._chance.choice(
                [
                    ("add", "counter", 1),
                    ("peek", "counter"),
                    ("set", "register", unique),
                    ("compare_set", "register", last_seen, unique),
                    ("peek", "register"),
                    ("delete", "register"),
                    ("append", "log", unique),
                    ("peek", "log"),
                    ("delete", "log"),
                    ("push", "queue", unique),
                ]
            )
            result = await self._record(store, verb, key, *arguments)
            if (verb, key) == ("peek", "register"):
                last_seen = result
            if verb == "push":
                await self._record(store, "pop", "queue")

    async def _commit(self, groups):
        while not self._stopping:
            await asyncio.gather(*(group.commit() for group in groups))
            self.commits += 1
            assert [group.commits for group in groups] == [self.commits] * 2

    async def _meet(self, stores):
        """A doubled arrival would release the first alone, and a lost release would hang."""
        while not self._stopping:
            first = stores[0].barrier("meeting", 2)
            await stores[0].peek("register")
            assert not first.done()
            await asyncio.gather(first, stores[1].barrier("meeting", 2))


async def kill_and_cut(folder, kills, seed=0):
    """After each restart, connections are also cut with replies or requests in flight."""
    chance = random.Random(seed)
    with (
        Restartable("--state", f"{folder}/state.db", "--log-level", "warning") as daemon,
        Proxy(daemon.host, daemon.port) as proxy,
    ):
        async with History(proxy.url, seed) as history:
            for _ in range(kills):
                await history.progress(chance.randrange(20, 100))
                setattr(proxy, chance.choice(["drop_replies", "drop_requests"]), True)
                await asyncio.sleep(chance.uniform(0, 0.01))
                proxy.cut()
                await history.progress(chance.randrange(20, 100))
                proxy.drop_replies = chance.random() < 0.5
                await asyncio.sleep(chance.uniform(0, 0.005))
                await asyncio.to_thread(daemon.restart)
                if proxy.drop_replies:
                    proxy.cut()
    return history


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        checked = asyncio.run(kill_and_cut(scratch, options.kills, options.seed))
    print(f"{len(checked.operations)} operations and {checked.commits} commits agree with the model")
