"""What the callback keeps from one call of the Trainer to the next."""

import os
import re
from collections.abc import Mapping
from typing import Any, Self
from weakref import WeakKeyDictionary

from lightning_ood.checks import require_count
from lightning_ood.engine.cache import FitCache
from lightning_ood.engine.data import ID, require_distinct, ungrouped
from lightning_ood.engine.handoff import Handoff
from lightning_ood.engine.keys import require_loggable
from lightning_ood.engine.options import Options
from lightning_ood.engine.outcome import Outcome
from lightning_ood.suite import DetectorSuite, storage


class State:
    """Its options, its fit and its last results.

    Attributes:
        folders: Where fits went, in this run or in the one that a checkpoint came from.
        trained_on: Each Trainer's last training and validation loaders, which it forgets itself.
    """

    def __init__(
        self,
        options: Options,
        ood_data: Mapping[str, Any] | None,
        every_n_epochs: int | None,
        suite: DetectorSuite | storage.Path | None,
        dirpath: storage.Path | None,
        name: str,
    ) -> None:
        if every_n_epochs is not None:
            require_count(every_n_epochs, "every_n_epochs")
        if not re.fullmatch(r"\w+", name):
            raise ValueError(f"`name` goes into file names, so it must be a word, not {name!r}.")
        self.options, self.every_n_epochs, self.name = options, every_n_epochs, name
        self.ood_data = ungrouped(ood_data)
        require_distinct([ID], self.ood_data, options.ood_label)
        names = [each.name for each in options.detectors or ()]
        require_loggable([*self.ood_data, *names, *(options.hints.extra_scores or ())])
        self.dirpath = None if dirpath is None else os.fspath(dirpath)
        self.cache = FitCache(options, suite)
        self.folders: list[str] = []
        self.trained_on: WeakKeyDictionary[Any, tuple[Any, Any]] = WeakKeyDictionary()
        self.outcome = Outcome()
        self._handoff = Handoff()

    def remember(self, *folders: str) -> None:
        self.folders = list(dict.fromkeys([*folders, *self.folders]))

    def put_away(self, send: bool) -> None:
        """Free the device. Under `ddp_spawn` this is a copy, so `send` its results back."""
        self.cache.suite = self.cache.suite and self.cache.suite.to("cpu")
        if send and self._handoff.is_spawned:
            self._handoff.send({"cache": self.cache.state(), "outcome": self.outcome.state()})

    def received(self) -> Self:
        """With whatever a spawned copy has sent."""
        if sent := self._handoff.receive():
            self.cache.restore(sent["cache"])
            self.outcome = Outcome.from_state(sent["outcome"])
        return self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"trained_on": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, trained_on=WeakKeyDictionary())
