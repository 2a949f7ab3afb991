"""What the callback keeps from one call of the Trainer to the next."""

import os
import re
from collections.abc import Mapping
from typing import Any, Self
from weakref import WeakKeyDictionary

from lightning_ood.callback.handoff import Handoff
from lightning_ood.checks import require_count
from lightning_ood.data.sources import require_distinct, ungrouped
from lightning_ood.engine.options import Options
from lightning_ood.fits.cache import FitCache
from lightning_ood.report import Report
from lightning_ood.rows import ID
from lightning_ood.suite import DetectorSuite, storage


class State:
    """The callback's options, its fit and its last results.

    Attributes:
        folders: Where fits were saved, in this run or in the run that a checkpoint came from.
        trained_on: Each Trainer's last training and validation loaders, which the Trainer drops.
    """

    def __init__(
        self,
        options: Options,
        ood_data: Mapping[str, Any] | None,
        every_n_epochs: int | None,
        suite: DetectorSuite | storage.Path | None,
        dirpath: storage.Path | None,
        name: str,
        upload_inputs: bool,
    ) -> None:
        if every_n_epochs is not None:
            require_count(every_n_epochs, "every_n_epochs")
        if not re.fullmatch(r"\w+", name):
            raise ValueError(f"`name` goes into file names, so it must be a word, not {name!r}.")
        self.options, self.every_n_epochs, self.name = options, every_n_epochs, name
        self.ood_data = ungrouped(ood_data)
        require_distinct([ID], self.ood_data, options.ood_label)
        names = [each.name for each in options.detectors or ()]
        for each in (*self.ood_data, *names, *(options.hints.extra_scores or ())):
            if "/dataloader_idx_" in f"/{each}":
                raise ValueError(f"Lightning reserves `dataloader_idx_` in keys. Rename {each!r}.")
        self.upload_inputs = upload_inputs
        self.dirpath = None if dirpath is None else os.fspath(dirpath)
        self.cache = FitCache(options, suite)
        self.folders: list[str] = []
        self.trained_on: WeakKeyDictionary[Any, tuple[Any, Any]] = WeakKeyDictionary()
        self.report: Report | None = None
        self._handoff = Handoff()

    def remember(self, *folders: str) -> None:
        self.folders = list(dict.fromkeys([*folders, *self.folders]))

    def put_away(self, send: bool) -> None:
        """Move the fit to the CPU. With `send`, a `ddp_spawn` child sends its results back."""
        self.cache.suite = self.cache.suite and self.cache.suite.to("cpu")
        if send and self._handoff.is_spawned:
            # Send the suite in its saved form, since a user's own detectors may not pickle.
            results = self.report and vars(self.report) | {"suite": None}
            self._handoff.send((self.cache.state(), results))

    def received(self) -> Self:
        """This state, updated with any results that a spawned process has sent."""
        if sent := self._handoff.receive():
            self.cache.restore(sent[0])
            self.report = sent[1] and Report(**sent[1] | {"suite": self.cache.suite})
        return self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"trained_on": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, trained_on=WeakKeyDictionary())
