"""Locks that remain usable in a forked child process."""

import os
import threading
import weakref


class Locks:
    """The two locks of an online re-ranker.

    Attributes
    ----------
    state
        Held while the state is read or changed. A fork acquires it, so the child's copy is
        consistent.
    saving
        Held throughout a save, so that files are replaced in the order of their states.
    """

    def __init__(self) -> None:
        self.state, self.saving = threading.Lock(), threading.Lock()
        with _registry_lock:
            _registry.add(self)


_registry: weakref.WeakSet[Locks] = weakref.WeakSet()
_registry_lock = threading.Lock()


def _acquire_all() -> None:
    _registry_lock.acquire()
    for locks in _registry:
        locks.state.acquire()


def _release_all() -> None:
    for locks in _registry:
        locks.state.release()
    _registry_lock.release()


def _reset_in_child() -> None:
    for locks in _registry:
        locks.saving = threading.Lock()  # the thread that held it does not exist in the child
    _release_all()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_acquire_all, after_in_parent=_release_all, after_in_child=_reset_in_child
    )
