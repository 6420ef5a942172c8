"""An export leaves a whole backup, or an error and no file."""

import os
import subprocess
import sys

import pytest

from tests.server.test_durability import mounted, opened

PGSERVER = [sys.executable, "-m", "pgserver"]
RECORDS = {b"%d" % number: os.urandom(2**20) for number in range(4)}


@pytest.fixture
async def state(tmp_path):
    async with opened(tmp_path / "state") as (storage, _):
        await storage.commit(RECORDS)
    return tmp_path / "state"


# Too little for SQLite's log; enough for the log, but not to move it into the file; enough for both.
@pytest.mark.parametrize(("room", "fits"), [("2m", False), ("5m", False), ("7m", False), ("10m", True)])
async def test_an_export_on_to_a_small_disk(state, tmp_path, room, fits):
    (disk := tmp_path / "disk").mkdir()
    (left := tmp_path / "left").mkdir()
    small = mounted(f"-t tmpfs -o size={room} tmpfs", disk)
    keep_what_is_left = ["sh", "-c", '"$@"; status=$?; cp -r disk/. left; exit $status', "sh"]
    export = [*PGSERVER, "--state", state, "--export", "disk/backup"]
    outcome = subprocess.run(
        [*small, *keep_what_is_left, *export], cwd=tmp_path, capture_output=True, text=True
    )
    assert (outcome.returncode, os.listdir(left)) == ((0, ["backup"]) if fits else (1, [])), outcome
    if fits:
        async with opened(left / "backup") as (_, records):
            assert records == RECORDS
    else:
        assert outcome.stdout == "" and outcome.stderr.startswith("pgserver: cannot export to disk/backup: ")


async def test_no_backup_is_put_beside_the_log_of_an_earlier_file(state, tmp_path):
    (tmp_path / "backup-wal").write_bytes(b"frames")
    export = [*PGSERVER, "--state", state, "--export", tmp_path / "backup"]
    outcome = subprocess.run(export, capture_output=True, text=True)
    assert outcome.returncode == 1 and "backup-wal is left from an earlier file" in outcome.stderr
    assert not (tmp_path / "backup").exists()
