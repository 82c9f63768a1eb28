"""Atomic file replacement: a reader sees the old content or the new, never a partial write."""

import os
import stat
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import BinaryIO
from uuid import uuid4

from rerank.errors import InputError

type FilePath = str | os.PathLike[str]

# A temporary file that has not been modified for this long belongs to a killed process.
STALE_SECONDS = 3600
_TEMPORARY_NAME = ".rerank-{}.tmp"
# Inside `commit_together`: the (temporary file, target) pairs that await their rename.
_pending: ContextVar[list[tuple[Path, Path]] | None] = ContextVar("pending", default=None)


@contextmanager
def open_atomic(path: FilePath, *, private: bool = False) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` if the block exits without an exception.

    An existing file's owner and mode are preserved. A new file has mode 0600 if `private`.
    """
    target = Path(path).expanduser().resolve()  # a symbolic link is followed, not replaced
    temporary = _make_temporary_path(target)
    try:
        existing = target.stat() if target.exists() else None
        if existing and not stat.S_ISREG(existing.st_mode):
            raise InputError(f"Cannot write {path}: it is not a regular file. Use another path.")
        _remove_stale_files(target.parent)
        mode = 0o600 if private or existing else 0o666
        with ExitStack() as on_failure:
            with open(temporary, "xb", opener=partial(os.open, mode=mode)) as file:
                on_failure.callback(temporary.unlink, missing_ok=True)
                if existing:
                    _copy_permissions(existing, temporary)
                yield file
                file.flush()
                os.fsync(file.fileno())
            if (pending := _pending.get()) is None:
                temporary.replace(target)
            else:
                pending.append((temporary, target))
            on_failure.pop_all()
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error


@contextmanager
def commit_together() -> Iterator[None]:
    """Defer the renames of this thread's `open_atomic` calls until the block exits.

    After an exception every path is unchanged. Files are renamed in the order of writing, so if
    the process is killed during the commit, the last file is new only if all are.
    """
    pending: list[tuple[Path, Path]] = []
    token = _pending.set(pending)
    try:
        yield
        with ExitStack() as backups, ExitStack() as rollback:
            for temporary, target in pending:
                if target.exists():
                    backup = _make_temporary_path(target)
                    backups.callback(backup.unlink, missing_ok=True)
                    with suppress(OSError):  # some file systems have no hard links
                        backup.hardlink_to(target)
                        rollback.callback(backup.replace, target)
                else:
                    rollback.callback(target.unlink, missing_ok=True)
                temporary.replace(target)
            rollback.pop_all()
    finally:
        _pending.reset(token)
        for temporary, _ in pending:
            temporary.unlink(missing_ok=True)


def _make_temporary_path(target: Path) -> Path:
    return target.with_name(_TEMPORARY_NAME.format(uuid4().hex))


def _remove_stale_files(directory: Path) -> None:
    for temporary in directory.glob(_TEMPORARY_NAME.format("[0-9a-f]" * 32)):
        with suppress(OSError):  # already removed by another process, or owned by another user
            if time.time() - temporary.stat().st_mtime > STALE_SECONDS:
                temporary.unlink()


def _copy_permissions(source: os.stat_result, path: Path) -> None:
    """Give `path` the group, owner and mode of `source`, as far as this process is permitted."""
    if hasattr(os, "chown"):
        for owner, group in ((-1, source.st_gid), (source.st_uid, -1)):
            with suppress(OSError):  # only root can change the owner
                os.chown(path, owner, group)
    path.chmod(stat.S_IMODE(source.st_mode))
