"""Returning results from spawned processes, which work on a copy of the parent's callback."""

import multiprocessing
import os
import pickle
import shutil
import tempfile
import uuid
import weakref
from pathlib import Path
from typing import Any

from lightning_ood.suite import storage


class Handoff:
    """A private temporary file that a spawned process writes and its parent reads."""

    def __init__(self) -> None:
        self._parent = os.getpid()
        self._folder = Path(tempfile.gettempdir(), f"lightning_ood-{uuid.uuid4().hex}")
        self._read = 0
        weakref.finalize(self, _remove, self._folder, self._parent)

    @property
    def is_spawned(self) -> bool:
        # Not `os.getppid()`, which under the start method `forkserver` is the server.
        starter = multiprocessing.parent_process()
        return starter is not None and starter.pid == self._parent

    def send(self, value: object) -> None:
        self._folder.mkdir(mode=0o700, exist_ok=True)
        storage.write_bytes(self._folder / "results", pickle.dumps(value))
        self._read = (self._folder / "results").stat().st_mtime_ns

    def receive(self) -> Any:
        """What was sent since the last call, or None."""
        path = self._folder / "results"
        if not path.exists() or (written := path.stat().st_mtime_ns) == self._read:
            return None
        self._read = written
        return pickle.loads(path.read_bytes())


def _remove(folder: Path, parent: int) -> None:
    if os.getpid() == parent:  # Forked loader workers exit with a copy of this finaliser.
        shutil.rmtree(folder, ignore_errors=True)
