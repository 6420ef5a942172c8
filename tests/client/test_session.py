"""`Session.ask`, whose caller writes the request and reads the reply on its own thread."""

import asyncio
import contextlib
import errno
import itertools
import os
import random
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import trustme

import pgcomm
from pgcomm._base import settings
from pgcomm._control import connection, request
from pgcomm._control.session import Session
from pgcomm._runtime.background import Task
from pgcomm._runtime.work import when_done
from pgproto import messages as m
from tests.support.daemon import Daemon
from tests.support.proxy import Proxy


@contextlib.contextmanager
def opened(url, job):
    async def open_session():
        session = Session(settings.target(url, job, None, 600))
        await session.open(30)
        return session

    session = Task(open_session()).wait()
    try:
        yield session
    finally:
        Task(session.close()).wait()


@pytest.fixture(params=["plain", "tls"])
def either(request, daemon, tmp_path, monkeypatch):
    """A daemon without TLS, and then one with it."""
    if request.param == "plain":
        yield daemon
        return
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "both.pem")
    monkeypatch.setenv("PGCOMM_TLS_CA", str(tmp_path / "ca.pem"))
    with Daemon("--tls-cert", tmp_path / "both.pem") as secure:
        yield secure


@pytest.fixture
def session(either, job):
    with opened(either.url, job) as session:
        yield session


def add(session, key="n"):
    return session.ask(m.Add(key, 1), m.Ok)


def test_a_waiting_thread_needs_no_other(session, monkeypatch):
    monkeypatch.setattr(request, "POLL_FOR", 60)
    held, go_on = threading.Event(), threading.Event()
    session.background.call(lambda: (held.set(), go_on.wait()))
    held.wait()
    try:
        assert [add(session).wait().value for _ in range(100)] == list(range(1, 101))
    finally:
        go_on.set()


def test_a_reply_that_nobody_waits_for_is_read(session):
    done = threading.Event()
    waiting = session.ask(m.Get(["late"]), m.Ok)
    when_done(waiting, done.set)
    session.ask(m.Set({"late": b"!"}), m.Ok)
    assert done.wait(30)
    assert waiting.wait().value == [b"!"]


async def test_refusals_cancelling_and_closing(url, job):
    with opened(url, job) as session:
        await session.ask(m.Set({"n": b"words"}), m.Ok)
        with pytest.raises(ValueError, match="not an integer"):
            await add(session)
        with pytest.raises(pgcomm.ServerError, match="replied with ok"):
            await session.ask(m.Peek("n"), m.Item)
        with pytest.raises(pgcomm.LimitError):
            await session.ask(m.Set({"k": bytes(session.welcome.max_frame)}), m.Ok)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(session.ask(m.Barrier("b", 2), m.Ok), 0.02)
        await session.ask(m.Barrier("b", 2), m.Ok)  # the cancelled arrival stands
        never = session.ask(m.Get(["never"]), m.Ok)
    for work in (never, add(session)):
        with pytest.raises(pgcomm.Error, match="closed"):
            await work


def test_threads_share_a_session_through_cuts_and_each_request_acts_once(daemon, job):
    with Proxy(daemon.host, daemon.port) as proxy, opened(proxy.url, job) as session:

        def count(thread):
            for step in range(10):
                works = [add(session, str(thread)) for _ in range(30)]
                if step % 4 == thread:
                    proxy.cut()
                assert [work.wait().value for work in works] == list(range(30 * step + 1, 30 * step + 31))
                assert Task(session.call(m.Peek(str(thread)), m.Ok, 30)).wait().value == b"%d" % (
                    30 * step + 30
                )

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(count, range(4)))


def test_a_withdrawal_follows_its_request_after_a_reconnect(daemon, job):
    with Proxy(daemon.host, daemon.port) as proxy, opened(proxy.url, job) as session:
        proxy.drop_requests = True
        waiting = Task(session.call(m.Get(["never"]), m.Ok, 0))
        proxy.dropped.wait()
        proxy.cut()
        with pytest.raises(pgcomm.StoreTimeout):
            waiting.wait()


def test_replies_are_acknowledged(job):
    with Daemon("--max-job-pending", "20000") as small, opened(small.url, job) as session:
        assert [add(session).wait().value for _ in range(1000)][-1] == 1000


def test_a_large_request_does_not_wait_for_the_daemon(session, either):
    value = os.urandom(2**25)
    either.process.send_signal(signal.SIGSTOP)
    try:
        works = [session.ask(message, m.Ok) for message in (m.Set({"k": value}), m.Peek("k"), m.Delete("k"))]
    finally:
        either.process.send_signal(signal.SIGCONT)
    assert [work.wait().value for work in works] == [None, value, True]


@contextlib.contextmanager
def at_bytecode(number, handler):
    """Call `handler` as a signal would, before that bytecode of the control code. Yields whether it did."""
    count, fired = itertools.count(), []

    def trace(frame, event, argument):
        if "_control" not in frame.f_code.co_filename:
            return None
        frame.f_trace_opcodes = True
        if event == "opcode" and next(count) == number:
            fired.append(True)
            handler()
        return trace

    sys.settrace(trace)
    try:
        yield fired
    finally:
        sys.settrace(None)


def everywhere(step):
    """Bytecode numbers, until several calls in a row were too short. Their length varies with timing."""
    fired = []
    for number in itertools.count(0, step):
        if len(fired) > 20 and not any(fired[-10:]):
            assert number > 300
            return
        yield number, fired


@pytest.fixture
def hasty(monkeypatch):
    monkeypatch.setattr(connection, "CHECK_EVERY", 0.005)
    monkeypatch.setattr(connection, "CLAIM_TRIES", 20)
    monkeypatch.setattr("pgcomm._control.session.BACKOFF", (0.001, 1.0))


@pytest.mark.parametrize("error", [KeyboardInterrupt, BlockingIOError])
def test_an_interruption_anywhere_is_raised_and_harms_no_other_request(hasty, session, error):
    def interrupt():
        raise error(errno.EAGAIN, "from the handler")

    descriptors = psutil.Process().num_fds()
    for number, outcomes in everywhere(1):
        key, raised = str(number), False
        bystander = session.ask(m.Barrier(key, 2), m.Ok)
        try:
            with at_bytecode(number, interrupt) as fired:
                add(session, key).wait()
        except error:
            raised = True
        assert raised == bool(fired)
        assert add(session, key).wait().value in ((1, 2) if raised else (2,))
        session.ask(m.Barrier(key, 2), m.Ok).wait()
        bystander.wait()
        outcomes.append(raised)
    assert psutil.Process().num_fds() <= descriptors


def test_a_handler_anywhere_may_wait_for_the_daemon(hasty, session):
    sums = []

    def handler():
        sums.append(add(session).wait().value)
        sums.append(Task(session.call(m.Add("n", 1), m.Ok, 30)).wait().value)

    descriptors = psutil.Process().num_fds()
    for number, outcomes in everywhere(3):
        with at_bytecode(number, handler) as fired:
            sums.append(add(session).wait().value)
        outcomes.append(bool(fired))
    assert sorted(sums) == list(range(1, len(sums) + 1))
    assert psutil.Process().num_fds() <= descriptors


def count_under_real_signals(url, job):
    def interrupt(*_):
        raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, interrupt)
    chance, last = random.Random(0), 0
    with opened(url, job) as session:
        for _ in range(200):
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-5, 1e-3))
                while True:
                    last = add(session).wait().value
            earlier, last = last, add(session).wait().value
            assert last - earlier in (1, 2)  # the interrupted one acted once at most
    return last


def test_real_signals(spawn, url, job):
    assert spawn().call(count_under_real_signals, url, job) >= 200


def _ask_in_a_child(url, job):
    with opened(url, job) as session:
        waiting = session.ask(m.Get(["late"]), m.Ok)
        if not (child := os.fork()):
            refused = 0
            for work in (waiting, add(session)):
                try:
                    work.wait()
                except pgcomm.Error as error:
                    refused += "forked" in str(error)
            os._exit(refused)
        refused = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        session.ask(m.Set({"late": b"!"}), m.Ok)
        return refused, waiting.wait().value, add(session).wait().value


def test_a_forked_child_is_refused_and_its_parent_goes_on(spawn, url, job):
    assert spawn().call(_ask_in_a_child, url, job) == (2, [b"!"], 1)
