import os
import sys
from pathlib import Path

import pytest

from rerank import InputError
from rerank.atomic import commit_together, open_atomic

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs owners, modes and pipes")


def write_text(path, text="new", **options):
    with open_atomic(path, **options) as file:
        file.write(text.encode())


def read_directory(directory):
    return {path.name: path.read_text() for path in directory.iterdir() if path.is_file()}


@posix
@pytest.mark.parametrize(("private", "mode"), [(True, 0o600), (False, 0o644)])
def test_new_file_mode_follows_private(tmp_path, private, mode):
    existing = os.umask(0o022)
    try:
        write_text(tmp_path / "state", private=private)
    finally:
        os.umask(existing)
    assert (tmp_path / "state").stat().st_mode & 0o777 == mode


@posix
def test_replaced_file_keeps_its_owner_and_mode(tmp_path):
    write_text(path := tmp_path / "state")
    path.chmod(0o640)
    if os.geteuid() == 0:
        os.chown(path, 4321, 4322)
    before = path.stat()
    write_text(path, private=True)
    after = path.stat()
    assert (after.st_uid, after.st_gid, after.st_mode) == (before.st_uid, before.st_gid, 0o100640)


@posix
def test_pipe_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match="not a regular file"):
        write_text(tmp_path / "pipe")
    assert (tmp_path / "pipe").is_fifo()


def test_only_stale_temporary_files_are_removed(tmp_path):
    old, live, other = f".rerank-{'a' * 32}.tmp", f".rerank-{'b' * 32}.tmp", ".rerank-notes.tmp"
    for name in (old, live, other):
        (tmp_path / name).touch()
    for name in (old, other):
        os.utime(tmp_path / name, (0, 0))
    write_text(tmp_path / "state")
    assert set(read_directory(tmp_path)) == {live, other, "state"}


def test_commit_together_defers_renames(tmp_path):
    write_text(tmp_path / "a", "old")
    with commit_together():
        write_text(tmp_path / "a")
        write_text(tmp_path / "b")
        assert (tmp_path / "a").read_text() == "old"
    assert read_directory(tmp_path) == {"a": "new", "b": "new"}


@pytest.mark.parametrize("failing", ["writing", "commit"])
def test_commit_together_rolls_back_on_failure(tmp_path, failing):
    def write_three():
        with commit_together():
            write_text(tmp_path / "a")
            write_text(tmp_path / "b")
            write_text(tmp_path / (Path("missing/c") if failing == "writing" else "c"))
            (tmp_path / "c").mkdir()

    write_text(tmp_path / "a", "old")
    with pytest.raises(OSError, match="c'"):
        write_three()
    assert read_directory(tmp_path) == {"a": "old"}
