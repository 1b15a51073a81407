"""Locks that are safe across `fork`."""

import logging  # noqa: F401 (a fork must take its lock after ours, as the DSL logs under ours)
import os
import threading


def fork_safe_lock() -> "threading.RLock":
    """A fork waits for it, so no child starts with the lock taken or its work half done."""
    lock = threading.RLock()
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )
    return lock
