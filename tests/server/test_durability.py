"""A real daemon with a state file: kills, pauses, damage and a full disk."""

import asyncio
import contextlib
import os
import resource
import shutil
import signal
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

import pgcomm
from pgproto import messages as m
from pgserver.errors import StartError
from pgserver.persistence.sqlite import FOLD_AT, SqliteStorage
from tests.support.core import World
from tests.support.daemon import Daemon, Restartable, refusal_to_start
from tests.support.history import Operation, first_impossible, kill_and_cut
from tests.support.ranks import Process, hear, say
from tests.support.wire import Wire

FORMAT_1 = Path(__file__).with_name("state-format-1.db")


@contextlib.asynccontextmanager
async def opened(path):
    storage = SqliteStorage(path)
    try:
        yield storage, await storage.open(print)
    finally:
        await storage.close()


async def test_histories_through_kills_and_cuts(tmp_path):
    history = await kill_and_cut(tmp_path, kills=5)
    assert history.commits and {"add", "append", "pop"} <= {each.verb for each in history.operations}


@pytest.mark.parametrize(
    "steps",
    [
        [("add", (1,), 1), ("add", (1,), 3)],
        [("set", (b"a",), None), ("peek", (), None)],
        [("push", (b"a",), None), ("push", (b"b",), None), ("pop", (), b"b")],
    ],
    ids=["doubled", "lost", "out of order"],
)
def test_the_checker_finds_what_it_should(steps):
    in_turn = [Operation(2 * at, 2 * at + 1, verb, "k", *rest) for at, (verb, *rest) in enumerate(steps)]
    assert first_impossible(in_turn) == in_turn[-1]
    if steps[0][0] != "add":
        assert first_impossible([each._replace(began=-1 - each.began) for each in in_turn]) is None


async def reduce_across_an_absence(url, rank):
    import numpy as np

    async with pgcomm.join(url, job="job", rank=rank, size=2, liveness=3, timeout=60) as g:
        await g.all_reduce(np.ones(1))
        say()
        await asyncio.to_thread(hear)
        say(int((await g.all_reduce(np.ones(1)))[0]))
        await g.commit()
        return g.generation, g.commits


@pytest.mark.parametrize("absence", ["killed", "paused"])
def test_ranks_carry_on_through_an_absence_longer_than_their_liveness(tmp_path, absence):
    with Restartable("--state", tmp_path / "state") as daemon, Process() as first, Process() as second:
        for rank, process in enumerate((first, second)):
            process.start(reduce_across_an_absence, daemon.url, rank)
        first.hear(), second.hear()
        daemon.kill() if absence == "killed" else daemon.process.send_signal(signal.SIGSTOP)
        first.tell(), second.tell()
        assert [first.hear(), second.hear()] == [2, 2]
        asyncio.run(asyncio.sleep(3.3))
        daemon.start() if absence == "killed" else daemon.process.send_signal(signal.SIGCONT)
        assert [first.result(), second.result()] == [(0, 1), (0, 1)]


async def wait_at_a_barrier(url, rank):
    async with pgcomm.join(url, job="job", rank=rank, size=2, liveness=600, timeout=60) as g:
        say()
        await (asyncio.Event().wait() if rank else g.barrier())


def test_a_rank_that_died_while_the_daemon_was_down_is_named(tmp_path):
    with Restartable("--state", tmp_path / "state") as daemon, Process() as survivor, Process() as victim:
        for rank, process in enumerate((survivor, victim)):
            process.start(wait_at_a_barrier, daemon.url, rank)
        survivor.hear(), victim.hear()
        daemon.kill()
        victim.kill()
        daemon.start()
        error = survivor.error()
        assert (type(error), error.ranks, error.pid) == (pgcomm.PeerError, [1], victim.pid)


async def test_a_daemon_without_state_says_so_and_so_do_its_clients(capfd):
    with Restartable() as daemon:
        async with pgcomm.connect(daemon.url, job="job", timeout=60) as store:
            waiting = store.get("k")
            daemon.restart()
            with pytest.raises(pgcomm.ServerError, match="came back empty"):
                await waiting
    assert "keeps nothing" in capfd.readouterr().err


async def test_the_file_is_private_and_locked_and_sigterm_leaves_it_whole(tmp_path):
    path = tmp_path / "a state?.db"
    with Daemon("--state", path) as daemon:
        async with pgcomm.connect(daemon.url, job="job") as store:
            await store.set("k", b"kept")
        assert "another pgserver is using it" in refusal_to_start("--state", path)
        daemon.process.terminate()
        assert daemon.process.wait(60) == 0
    assert list(tmp_path.iterdir()) == [path] and path.stat().st_mode & 0o777 == 0o600
    async with opened(path) as (_, records):
        assert World(records=records).daemon.jobs["job"].store.peek("k") == b"kept"


async def test_the_file_shrinks_with_its_contents(tmp_path):
    path = tmp_path / "state"
    async with opened(path) as (storage, _):
        await storage.commit({b"small": b"1"})
        await storage.commit({b"large": os.urandom(8 * FOLD_AT)})
        await storage.commit({b"large": None})
        for _ in range(40):
            await storage.commit({b"busy": (last := os.urandom(FOLD_AT // 8))})
    assert path.stat().st_size < 2 * FOLD_AT
    async with opened(path) as (_, records):
        assert records == {b"small": b"1", b"busy": last}


def run_sql(statement):
    def damage(path):
        with contextlib.closing(sqlite3.connect(path)) as database:
            database.executescript(statement)

    return damage


def edit(change):
    return lambda path: path.write_bytes(change(path.read_bytes()))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (edit(lambda content: b"notes\n" * 1000), "no state file"),
        (edit(lambda content: content[: len(content) // 2]), "damaged"),
        (edit(lambda content: content.replace(b"a value", b"a valve")), "checksum"),
        (edit(lambda content: content[:8192] + bytes(len(content) - 8192)), "damaged"),
        (run_sql("PRAGMA user_version = 3"), "format 3.*upgrade"),
        (run_sql("PRAGMA application_id = 0"), "another program's"),
    ],
)
async def test_a_file_that_cannot_be_trusted_is_refused_untouched(tmp_path, damage, cause):
    path = Path(shutil.copy(FORMAT_1, tmp_path))
    damage(path)
    before = path.read_bytes()
    with pytest.raises(StartError, match=cause):
        async with opened(path):
            pass
    assert path.read_bytes() == before


def test_a_state_path_that_cannot_be_used_is_one_line(tmp_path):
    assert "No such file or directory" in refusal_to_start("--state", tmp_path / "absent" / "state")


def first_life(world):
    """What state-format-1.db holds: a record of every kind. A later format gets a file of its own."""
    survivor, expelled = world.group(2)
    expelled.disconnect()
    survivor.notify(m.Gone(expelled.endpoint.listener))
    survivor.start(m.Regroup(0))
    newcomer = world.client()
    newcomer.join(1, 2)
    for member in (survivor, newcomer):
        member.start(m.Arrive(1, "", 0, "0-1", commit=True))
    survivor.value(m.Set({"k": b"a value", "n": b"41"}))
    survivor.value(m.Set({"brief": b""}, ttl=30))
    survivor.value(m.Set({"mine": b""}, ephemeral=True, scope=m.Scope(1)))
    survivor.value(m.Push("q", b"item"))
    survivor.value(m.Watch(7, "n"))
    survivor.link.deaf = True
    return survivor, expelled, survivor.start(m.Add("n", 1))


async def test_a_file_of_format_1_still_opens(tmp_path):
    world = World()
    survivor, expelled, unanswered = first_life(world)
    async with opened(shutil.copy(FORMAT_1, tmp_path)) as (_, records):
        world.records = dict(records)
    world.restart()
    survivor.connect()
    assert unanswered.reply == m.Ok(42)
    assert [change.value for change in survivor.ask(m.Poll(7, 0)).changes] == [b"41", b"42"]
    assert survivor.ask(m.Pop("q")).value == b"item"
    assert survivor.value(m.Keys("", m.Scope(1))) == ["mine"]
    assert expelled.connect().last(m.Ended).cause == "expelled"
    assert world.daemon.jobs["job"].groups["world"].commits == 1
    world.wait(31)
    assert survivor.value(m.Keys()) == ["k", "n"]
    assert survivor.value(m.Get(["k", "n"])) == [b"a value", b"42"]


def mounted(options, folder):
    """A command prefix under which something is mounted on `folder`, which `options` may call $0."""
    mount = f'mount {options} "$0" && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, folder]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("it needs to mount a file system in a namespace")
    return prefix


@pytest.fixture
def small_disk(tmp_path):
    return mounted("-t tmpfs -o size=4m tmpfs", tmp_path)


async def test_a_backup_is_imported_from_a_read_only_file_system(tmp_path):
    (backups := tmp_path / "backups").mkdir()
    async with opened(backups / "backup") as (storage, _):
        await storage.commit({b"k": b"v"})
    command = [sys.executable, "-m", "pgserver", "--state", tmp_path / "new", "--import", backups / "backup"]
    subprocess.run([*mounted('--bind -o ro "$0"', backups), *command], check=True, timeout=60)
    async with opened(tmp_path / "new") as (_, records):
        assert records == {b"k": b"v"}


async def until_it_is_taken(write):
    async with asyncio.timeout(60):
        while True:
            with contextlib.suppress(pgcomm.LimitError):
                return await write()
            await asyncio.sleep(0.05)


async def until_it_is_refused(write):
    async with asyncio.timeout(60):
        with pytest.raises(pgcomm.LimitError, match="disk is full"):
            while True:
                await write()


async def test_on_a_disk_that_others_fill_writes_are_refused_and_the_rest_goes_on(tmp_path, small_disk):
    with Daemon("--state", tmp_path / "state", prefix=small_disk) as daemon:
        filler = Path(f"/proc/{daemon.process.pid}/root{tmp_path}/filler")
        async with pgcomm.connect(daemon.url, job="job", timeout=60) as store:
            await store.multi_set({"kept": b"v", "large": bytes(2**19)})
            with pytest.raises(OSError, match="No space"):
                filler.write_bytes(bytes(2**23))
            await until_it_is_refused(lambda: store.add("n"))
            count = int(await store.peek("n") or 0)
            async with pgcomm.connect(daemon.url, job="job", timeout=60) as newcomer:
                assert await newcomer.get("kept") == b"v"
                assert await newcomer.delete("large")
                filler.unlink()
                assert await until_it_is_taken(lambda: newcomer.add("n")) == count + 1


@pytest.mark.parametrize("size", [2000, 100_000])
@pytest.mark.parametrize("remedy", ["keys", "job"])
async def test_when_the_state_fills_its_disk_other_jobs_commit_and_deleting_makes_room(
    tmp_path, small_disk, size, remedy
):
    def write(store):
        return store.multi_set({os.urandom(8).hex(): bytes(size) for _ in range(100_000 // size)})

    with Daemon("--state", tmp_path / "state", prefix=small_disk) as daemon, Wire(daemon, "other") as other:
        other.ask(m.Join("world", m.Endpoint("host", 1, b"", "", 1), 1, 1, 0))
        async with pgcomm.connect(daemon.url, job="job", timeout=60) as store:
            await until_it_is_refused(lambda: write(store))
            assert len(keys := await store.keys()) * size > 2**19
            for seq in range(50):  # on its first connection
                assert other.ask(m.Arrive(0, "", seq, "0", commit=True)) == m.Committed(seq + 1, 0)
            if remedy == "keys":
                assert all(await asyncio.gather(*map(store.delete, keys)))
        if remedy == "job":
            assert other.ask(m.DeleteJob("job")) == m.Ok(True)
        async with pgcomm.connect(daemon.url, job="job", timeout=60) as store:
            for _ in range(5):
                await until_it_is_taken(lambda: write(store))


@pytest.mark.parametrize("kind", ["an export", "a copy from before this run", "a file of format 1"])
@pytest.mark.parametrize("writes", [1, 20])
async def test_the_log_of_a_crash_is_never_replayed_on_to_a_backup(tmp_path, kind, writes):
    path, backup = tmp_path / "state", tmp_path / "backup"
    async with opened(path) as (storage, _):
        await storage.commit({b"k": b"old"})
    if kind == "an export":
        command = [sys.executable, "-m", "pgserver", "--state", path, "--export", backup]
        subprocess.run(command, check=True, timeout=60)
    else:
        shutil.copy(FORMAT_1 if kind == "a file of format 1" else path, backup)
    async with opened(backup) as (_, saved):
        pass
    crashed = tmp_path / "crashed"
    for _ in range(2):  # the second run takes up the log of the first
        async with opened(path) as (storage, _):
            for _ in range(writes):
                await storage.commit({b"k": os.urandom(FOLD_AT // 8)})
            await storage.commit({b"k": b"new"})
            subprocess.run(["cp", path, crashed], check=True)  # from outside, since closing drops locks
            log = Path(f"{path}-wal").read_bytes()
        shutil.copy(crashed, path)
        Path(f"{path}-wal").write_bytes(log)
    assert await SqliteStorage(path).snapshot() == {b"k": b"new"}

    shutil.copy(backup, path)
    with pytest.raises(StartError, match="state-wal was written for another copy.*delete that log"):
        async with opened(path):
            pass
    assert path.read_bytes() == backup.read_bytes()
    Path(f"{path}-wal").unlink()
    async with opened(path) as (_, records):
        assert records == saved


async def test_what_was_refused_for_want_of_room_is_not_there_after_a_kill(tmp_path):
    with Restartable("--state", tmp_path / "state") as daemon:
        async with pgcomm.connect(daemon.url, job="job", timeout=60) as store:
            await store.set("before", b"")
            resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (2**20, 2**20))
            with pytest.raises(pgcomm.LimitError, match="cannot write its state"):
                await store.set("large", bytes(2**22))
            await until_it_is_taken(lambda: store.set("after", b""))
            daemon.restart()
            assert await store.keys() == ["after", "before"]
