import zipfile
from contextlib import suppress

import pytest

from clinmm.runtime.archive import files_in, new_archive, unpacked
from clinmm.runtime.errors import ClinmmError
from clinmm.runtime.files import json_text

FILES = {"key": "secret", "studies/one/text": "a study " * 20}


def write(path, *, overwrite=False):
    with new_archive(path, "ours", overwrite=overwrite) as folder:
        (folder / "studies/one").mkdir(parents=True)
        for name, text in FILES.items():
            (folder / name).write_text(text)
    return path


def read(path, command="ours"):
    with unpacked(path, command, path.with_name("home")) as (folder, _):
        return {name: (folder / name).read_text() for name in files_in(folder)}


def test_a_backup_is_private_and_replaces_only_a_backup(tmp_path):
    assert write(tmp_path / "backup").stat().st_mode & 0o077 == 0
    assert read(write(tmp_path / "backup", overwrite=True)) == FILES
    (tmp_path / "ledger").write_text("precious")
    for name, overwrite in (("backup", False), ("ledger", True), (".", True)):
        with pytest.raises(ClinmmError, match="already exists"):
            write(tmp_path / name, overwrite=overwrite)


def test_one_that_is_cut_or_changed_anywhere_is_refused_or_still_gives_the_same_files(tmp_path, monkeypatch):
    monkeypatch.setattr("clinmm.runtime.service.sync", lambda path: None)
    whole = (path := write(tmp_path / "backup")).read_bytes()
    for place in range(len(whole)):
        path.write_bytes(whole[:place])
        with pytest.raises(ClinmmError, match="damaged"):
            read(path)
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << place % 8]) + whole[place + 1 :])
        with suppress(ClinmmError):
            assert read(path) == FILES
    assert not (tmp_path / "home").exists()


@pytest.mark.parametrize("name", ["../outside", "/outside", "studies/../../outside", ".hidden"])
def test_no_file_lands_outside_the_home(tmp_path, name):
    with zipfile.ZipFile(tmp_path / "backup", "w") as archive:
        archive.writestr("clinmm-backup.json", json_text({"command": "ours", "made": "", "files": [name]}))
        archive.writestr(name, "text")
    with pytest.raises(ClinmmError, match="not a backup"):
        read(tmp_path / "backup")
    assert [path.name for path in tmp_path.iterdir()] == ["backup"]


def test_one_of_the_other_side_or_too_large_is_refused(tmp_path, monkeypatch):
    path = write(tmp_path / "backup")
    with pytest.raises(ClinmmError, match="not a backup of theirs"):
        read(path, "theirs")
    monkeypatch.setattr("clinmm.runtime.archive.MOST_BYTES", 100)
    for action in (lambda: read(path), lambda: write(tmp_path / "another")):
        with pytest.raises(ClinmmError, match="limit"):
            action()
