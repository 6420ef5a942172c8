"""Ties SQLite's write-ahead log to its file. SQLite would replay it on to any file of that name.

Each log begins by giving the state a new stamp, and notes the one before. The file by itself has one of the
two, depending on how much of the log has been moved into it. A backup has neither.
"""

import contextlib
import os
import sqlite3
from pathlib import Path


def stamp(writer: sqlite3.Connection, version: int) -> None:
    """Part of a log's first transaction."""
    writer.execute("CREATE TABLE IF NOT EXISTS stamps (earlier BLOB, present BLOB)")
    if not writer.execute("UPDATE stamps SET earlier = present, present = ?", [os.urandom(16)]).rowcount:
        writer.execute("INSERT INTO stamps VALUES (NULL, ?)", [os.urandom(16)])
    writer.execute(f"PRAGMA user_version = {version}")  # also puts the schema in the log


def belongs(reader: sqlite3.Connection, path: Path) -> bool:
    """`reader` sees the file through its log."""
    if (logged := _stamps(reader)) is None or logged[0] is None:
        return True  # the file had no stamp when the log began: it is new, or of format 1
    with contextlib.closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)) as alone:
        alone.execute("PRAGMA writable_schema = ON")  # to read a file that a checkpoint has yet to lengthen
        own = _stamps(alone)
    return own is not None and own[1] in logged


def _stamps(reader: sqlite3.Connection) -> tuple[bytes | None, bytes] | None:
    if not reader.execute("SELECT 1 FROM sqlite_master WHERE name = 'stamps'").fetchone():
        return None
    row: tuple[bytes | None, bytes] | None = reader.execute("SELECT * FROM stamps").fetchone()
    return row
