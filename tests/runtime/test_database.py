import fcntl
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from clinmm.runtime.database import Database, StorageError
from clinmm.runtime.service import write_private

FIRST, SECOND = "CREATE TABLE one (value);", "CREATE TABLE two (value);"
WRITER = f"""
import os, pathlib, sys
from clinmm.runtime.database import Database
from clinmm.runtime.terminal import run_service

database = Database(pathlib.Path(sys.argv[1]), {FIRST!r})
database.change("INSERT INTO one VALUES (7)")
"""


def written(path, ending):
    subprocess.run([sys.executable, "-c", WRITER + ending, path], check=True)
    return path


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if not path.name.endswith("-shm")}


@pytest.mark.parametrize("ending", ["", "run_service(lambda: None)", "database.checkpoint(); os._exit(0)"])
def test_the_file_alone_is_whole_even_while_another_process_has_it_open(tmp_path, ending):
    with closing(Database(tmp_path / "live", FIRST)):
        code = "import shutil, sys; shutil.copy(*sys.argv[1:])"  # In this process, it would drop SQLite's locks.
        subprocess.run([sys.executable, "-c", code, written(tmp_path / "live", ending), tmp_path / "copy"], check=True)
    assert Database(tmp_path / "copy", FIRST, mode="read").pairs("SELECT 1, value FROM one") == {1: 7}


@pytest.mark.parametrize("ending", ["", "os._exit(0)"], ids=["closed", "killed"])
@pytest.mark.parametrize("schemas", [[FIRST], [FIRST, SECOND]], ids=["this format", "an earlier format"])
def test_reading_leaves_the_files_as_they_are(tmp_path, ending, schemas):
    path = written(tmp_path / "odd ?#% name", ending)
    before = contents(tmp_path)
    with closing(Database(path, *schemas, mode="read")) as database:
        assert database.pairs("SELECT 1, value FROM one") == {1: 7}
        assert len(database.rows("SELECT * FROM sqlite_master")) == len(schemas)
        with pytest.raises(StorageError, match="readonly"):
            database.change("DELETE FROM one")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("mode", ["read", "write"])
def test_a_file_that_was_emptied_is_not_a_new_one_and_keeps_its_wal(tmp_path, mode):
    path = written(tmp_path / "emptied", "os._exit(0)")
    shutil.copy(path, tmp_path / "without its wal")
    path.write_bytes(b"")
    sqlite3.connect(tmp_path / "blank").execute("VACUUM").connection.close()
    before = contents(tmp_path)
    for name in ("emptied", "without its wal", "blank", "missing"):
        with pytest.raises(StorageError, match=f"{name} is damaged.*restore FILE"):
            Database(tmp_path / name, FIRST, mode=mode)
    assert contents(tmp_path) == before


def test_on_macos_the_drive_is_told_to_flush_the_file_and_then_each_new_folder(tmp_path, monkeypatch):
    flushed = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda descriptor, command: flushed.append(os.fstat(descriptor).st_ino))
    write_private(tmp_path / "new/key", "secret")
    assert flushed == [path.stat().st_ino for path in (tmp_path / "new/key", tmp_path / "new", tmp_path)]
    database = Database(tmp_path / "database", FIRST)
    assert [database.rows(f"PRAGMA {name}")[0][0] for name in ("fullfsync", "synchronous")] == [1, 2]
