"""Daemons on one etcd, ways to depose the active one, and the history check through all of them.

python -m tests.server.etcd.takeovers --takeovers 100
"""

import argparse
import asyncio
import collections
import contextlib
import itertools
import random
import signal
import tempfile
import time

from pgproto import messages as m
from tests.server.web.browsing import fetch
from tests.support.daemon import Restartable
from tests.support.etcd import Etcd, new_prefix
from tests.support.history import History
from tests.support.proxy import Proxy
from tests.support.wire import Wire

WAYS = ("kill", "freeze", "partition", "hand-over")


class Daemons(list):
    """Each reaches etcd through proxies of its own, which can cut it off."""

    def __init__(self, etcd, prefix, *flags, count=2):
        self._proxies = {}
        with contextlib.ExitStack() as stack:
            for _ in range(count):
                proxies = [stack.enter_context(Proxy("127.0.0.1", port)) for port in etcd.ports]
                urls = ",".join(proxy.url.replace("pgcomm", "http") for proxy in proxies)
                etcd_flags = ("--etcd", urls, "--etcd-prefix", prefix, "--etcd-lease", "2")
                self.append(stack.enter_context(Restartable(*etcd_flags, *flags)))
                self._proxies[self[-1]] = proxies
            self._stack = stack.pop_all()
        self.url = ",".join(daemon.url for daemon in self)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._stack.close()

    def active(self, but=None):
        """Waits until one says that it is."""
        deadline = time.monotonic() + 60
        while time.monotonic() < deadline:
            for daemon in self:
                if daemon is not but and fetch(daemon, "/readyz").status == 200:
                    return daemon
            time.sleep(0.02)
        raise AssertionError("no daemon took over")

    def cut_off(self, daemon):
        for proxy in self._proxies[daemon]:
            proxy.drop_requests = proxy.drop_replies = True

    def reconnect(self, daemon):
        for proxy in self._proxies[daemon]:
            proxy.cut()

    @contextlib.contextmanager
    def deposed(self, daemon, way):
        """It comes back at the end."""
        if way == "freeze":
            daemon.process.send_signal(signal.SIGSTOP)
            yield
            daemon.process.send_signal(signal.SIGCONT)
        elif way == "partition":
            self.cut_off(daemon)
            yield
            self.reconnect(daemon)
        else:
            daemon.process.send_signal(signal.SIGKILL if way == "kill" else signal.SIGTERM)
            yield
            assert daemon.process.wait(60) == (-signal.SIGKILL if way == "kill" else 0)
            daemon.restart()

    def welcomed(self, but=None):
        """The active daemon, and a client that stays with it."""
        while True:
            daemon = self.active(but)
            wire = Wire(daemon, "pinned")
            if isinstance(wire.greeting, m.Welcome):
                return daemon, wire
            wire.socket.close()


def take_over(daemons, way, meanwhile):
    """A client of the old daemon must get no answer from it once the new one has served."""
    old, pinned = daemons.welcomed()
    with pinned:
        with daemons.deposed(old, way):
            daemons.welcomed(but=old)[1].socket.close()
            with contextlib.suppress(ConnectionError):
                pinned.send(m.Peek("k"), m.Set({"k": b"from the old daemon"}))
            meanwhile()
        assert pinned.read() is None


def disturb(etcd, daemons, takeovers, ways, chance, progress):
    """In about half of the takeovers an etcd member is killed as well, as often as not its leader."""
    done = collections.Counter()
    for number, way in enumerate(itertools.islice(itertools.cycle(ways), takeovers)):
        progress()
        victims = []
        if number == 0 or chance.random() < 0.5:
            victims = [chance.choice([etcd.leader(), chance.randrange(3)])]
        etcd.kill(*victims)
        take_over(daemons, way, progress)
        etcd.start(*victims)
        done.update([way] + ["etcd member killed"] * len(victims))
    progress()
    return done


async def check_history(etcd, takeovers, ways=WAYS, seed=0, count=2):
    loop, chance = asyncio.get_running_loop(), random.Random(seed)
    with Daemons(etcd, new_prefix(), "--log-level", "error", count=count) as daemons:
        async with History(daemons.url, seed) as history:

            def progress():
                asyncio.run_coroutine_threadsafe(history.progress(chance.randrange(50, 200)), loop).result()

            done = await asyncio.to_thread(disturb, etcd, daemons, takeovers, ways, chance, progress)
    return history, done


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--takeovers", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, Etcd(scratch) as cluster:
        checked, counts = asyncio.run(
            check_history(cluster, options.takeovers, WAYS[:3], options.seed, count=3)
        )
    print(f"{len(checked.operations)} operations and {checked.commits} commits agree with the model")
    print(", ".join(f"{what}: {count}" for what, count in counts.items()))
