import json
import os
import pty
import subprocess

import pytest

import pgcomm
from tests.client.cli.commands import PGCOMM, Command, run
from tests.support.daemon import Daemon


def command(url, *arguments, **options):
    return run(*PGCOMM, *arguments, "--url", url, "--timeout", 60, **options)


async def test_keys_are_the_ones_that_programs_see(url, job):
    def keys(*arguments, **options):
        return command(url, "keys", *arguments, env={"PGCOMM_JOB": job}, **options)

    every_byte = bytes(range(256))
    async with pgcomm.connect(url, job=job) as store:
        keys("set", "rate", "0.1 é")
        assert await store.peek("rate") == "0.1 é".encode()
        setting = ["keys", "set", "blob", "-", "--job", job, "--url", url, "--timeout", 60]
        with Command(*PGCOMM, *setting, stdin=subprocess.PIPE, text=False) as piped:
            assert piped.finish(every_byte).returncode == 0
        assert await store.peek("blob") == every_byte
        assert keys("get", "blob", text=False).stdout == every_byte

        await store.set("r\x1b[2J", b"")
        assert keys("list", "r").stdout == "r\\x1b[2J\nrate\n"
        assert json.loads(keys("list", "--json").stdout) == await store.keys()
        keys("delete", "rate")
        assert await store.peek("rate") is None
        assert "no key 'rate'" in keys("get", "rate", status=1).stderr

        changes = store.watch("brief")
        keys("set", "brief", "x", "--ttl", 0.01)
        assert [(await anext(changes)).value for _ in range(2)] == [b"x", None]


async def test_a_value_cannot_drive_the_terminal(url, job):
    async with pgcomm.connect(url, job=job) as store:
        await store.set("k", b"one\ntwo\x1b[2J\xff")
    screen, terminal = pty.openpty()
    try:
        command(url, "keys", "get", "k", "--job", job, stdout=terminal)
        assert os.read(screen, 100) == b"one\r\ntwo\\x1b[2J\\xff\r\n"
    finally:
        os.close(screen)
        os.close(terminal)


async def test_only_an_admin_deletes_jobs_and_a_running_one_only_by_force(tmp_path):
    def jobs(token, *arguments, **options):
        return command(daemon.url, "jobs", *arguments, env={"PGCOMM_TOKEN": token}, **options)

    (tmp_path / "tokens").write_text("admin-token admin\nteam-token job old\n")
    with Daemon("--token-file", str(tmp_path / "tokens")) as daemon:
        async with pgcomm.connect(daemon.url, job="old", token="team-token") as store:
            await store.multi_set({"a": b"1", "b": b"2"})
        async with pgcomm.connect(daemon.url, job="busy", token="admin-token") as busy:
            rows = [line.split()[:4] for line in jobs("admin-token", "list").stdout.splitlines()]
            assert rows == [["JOB", "CLIENTS", "GROUPS", "KEYS"], ["busy", *"100"], ["old", *"002"]]
            assert [job["name"] for job in json.loads(jobs("team-token", "list", "--json").stdout)] == ["old"]
            assert "PGCOMM_TOKEN" in jobs("", "list", status=1).stderr

            assert "admin" in jobs("team-token", "delete", "old", status=1).stderr
            assert "no job 'typo'" in jobs("admin-token", "delete", "old", "typo", status=1).stderr
            assert "1 client connected" in jobs("admin-token", "delete", "old", "busy", status=1).stderr
            deleted = jobs("admin-token", "delete", "old", "busy", "--force").stdout
            assert deleted == "deleted job old\ndeleted job busy\n"
            with pytest.raises(pgcomm.ServerError):
                await busy.peek("a")
        async with pgcomm.connect(daemon.url, job="old", token="team-token") as store:
            assert await store.keys() == []
