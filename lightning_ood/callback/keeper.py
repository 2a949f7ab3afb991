"""Having a fit for the model's present weights, and never using one for others."""

import json
import time
import uuid
from dataclasses import asdict
from typing import Any, NamedTuple

from lightning_ood import snapshot, storage
from lightning_ood.callback import store
from lightning_ood.callback.findings import Findings
from lightning_ood.callback.fitting import calibrate, fit_suite, make_profile, probe_together
from lightning_ood.callback.running import Runner
from lightning_ood.callback.settings import Settings
from lightning_ood.callback.sources import Source, Sources
from lightning_ood.callback.tally import tally_source
from lightning_ood.checks import NotFittedError
from lightning_ood.model.binding import require_same_weights, saved_layout
from lightning_ood.model.fingerprint import Fingerprint, differences, fingerprint
from lightning_ood.model.layout import Layout
from lightning_ood.model.reader import Reader
from lightning_ood.rows import Task
from lightning_ood.statistics import ranks
from lightning_ood.suite import DetectorSuite


class Ready(NamedTuple):
    """A suite for the present weights, and how to read the model for it."""

    suite: DetectorSuite
    reader: Reader
    calibration: tuple[Source, tuple[Findings, Findings]] | None = None
    """The data that it was calibrated on just now, and what was found there."""


class Keeper:
    """A cache of the fit, keyed on the weights: in memory, then on disk, then fitted anew."""

    def __init__(self, settings: Settings, given: DetectorSuite | storage.Path | None) -> None:
        if given is not None and not isinstance(given, DetectorSuite):
            given = DetectorSuite.load(given, settings.detectors or ())
        self.settings = settings
        self.given = self.suite = given and given.to(given.fitted.device)
        self.task: Task | None = None
        # Marks the fits that were made from this callback's data.
        self.token = uuid.uuid4().hex
        # Where fits went, in this run or the one that a checkpoint came from.
        self.folders: list[str] = []

    def remember(self, *folders: str) -> None:
        self.folders = list(dict.fromkeys([*folders, *self.folders]))

    def start_training(self) -> None:
        """Forget the fits so far, as the data may differ now."""
        self.given = self.suite = self.task = None
        self.token = uuid.uuid4().hex

    def free_device(self) -> None:
        self.suite = self.suite and self.suite.to("cpu")

    def state(self) -> dict[str, Any]:
        return {"suite": self.suite and self.suite.state(), "token": self.token}

    def restore(self, state: dict[str, Any]) -> None:
        own = [
            *(self.settings.detectors or ()),
            *(self.given.detectors.values() if self.given else ()),
        ]
        if state["token"] != self.token:
            self.start_training()
        self.token = state["token"]
        self.suite = state["suite"] and DetectorSuite.from_state(state["suite"], own)

    def folder(self, trainer: Any) -> str:
        return self.settings.dirpath or store.default_folder(trainer)

    def obtain(self, runner: Runner, sources: Sources) -> Ready:
        weights = fingerprint(runner.module)
        if any(theirs != weights for theirs in ranks.gathered(weights)):
            raise ValueError("The ranks hold different weights, so no one fit can serve them all.")
        suite = self._remembered(runner, weights) or self._saved(runner, sources, weights)
        if suite is None:
            ready = self.fit(runner, sources)
            if sources.stage != "fit":
                self.save(runner, ready.suite)
        else:
            ready = self._adopt(runner, sources, suite.to(runner.device))
        self.suite = ready.suite
        return ready

    def fit(self, runner: Runner, sources: Sources) -> Ready:
        """Fit and calibrate. A sanity check, whose results Lightning discards, has a token fit."""
        sanity = runner.trainer.sanity_checking
        with ranks.together():
            reference = sources.evaluated()[0] if sanity else sources.reference()
            held_out = None if sanity else sources.calibration()
        if reference is None:
            raise NotFittedError(
                "OODCallback has no fit for these weights, and no data to make one from. Pass "
                "`reference_data=` (the training data) with `calibration_data=`; or the "
                "`ckpt_path=` beside which training saved a fit with the same options; or "
                "`suite=`, the path of such a fit."
            )
        suite, reader = fit_suite(runner, reference, self.task)
        self._bind(suite, reader, trained=sources.stage == "fit")
        return self._calibrated(runner, Ready(suite, reader), held_out)

    def save(self, runner: Runner, suite: DetectorSuite, checkpoint: str | None = None) -> None:
        """As the current fit, or beside the checkpoint whose weights it is for."""
        folder, name = self.folder(runner.trainer), self.settings.name
        with ranks.together():
            if runner.trainer.is_global_zero and not runner.trainer.fast_dev_run:
                if checkpoint is None:
                    store.save_current(suite, folder, name)
                else:
                    suite.save(store.beside(checkpoint, name))

    def _bind(self, suite: DetectorSuite, reader: Reader, trained: bool) -> None:
        suite.provenance = {
            "layout": asdict(reader.layout),
            "weights": fingerprint(reader.model, castable=True),
            "token": self.token,
            "trained": trained,
            "time": time.time(),
        }

    def _remembered(self, runner: Runner, weights: Fingerprint) -> DetectorSuite | None:
        known = self.suite.provenance if self.suite else {}
        if known and not differences(known["weights"], weights):
            return self.suite
        if self.given is None:
            return None
        try:
            require_same_weights(runner.module, self.given)
            if self.suite and not self.given.provenance:
                require_same_weights(runner.module, self.suite)  # As bound on its first use.
        except ValueError:
            if self.settings.reference_data is None:
                raise
            return None
        return self.given

    def _saved(
        self, runner: Runner, sources: Sources, weights: Fingerprint
    ) -> DetectorSuite | None:
        """Only rank 0 looks, as other nodes may not see its files."""
        if sources.stage == "fit":
            return None
        checkpoint, state = runner.trainer.ckpt_path, None
        folders = [store.folder_of(str(checkpoint))] if checkpoint else []
        folders += [self.folder(runner.trainer), *self.folders]
        with ranks.together():
            fits = () if ranks.rank() else store.saved_fits(folders, self.settings.name)
            if path := next(
                (p for p, header in fits if self._serves(header, runner, weights)), None
            ):
                state = storage.read(path)
        state = ranks.from_rank(state)
        return DetectorSuite.from_state(state, self.settings.detectors or ()) if state else None

    def _serves(self, header: dict[str, Any], runner: Runner, weights: Fingerprint) -> bool:
        """Whether a saved fit is for these weights, and agrees with every option that was given."""
        settings, provenance = self.settings, header["provenance"]
        if differences(provenance["weights"], weights):
            return False
        wanted = settings.detectors and snapshot.of_detectors(settings.detectors)
        return (
            (settings.reference_data is None or provenance["token"] == self.token)
            and settings.hints.allows(Layout(**provenance["layout"]), runner.module)
            and (
                not wanted
                or header["wanted"] == json.loads(json.dumps(wanted, default=lambda _: None))
            )
        )

    def _adopt(self, runner: Runner, sources: Sources, suite: DetectorSuite) -> Ready:
        """Apply this callback's options to a suite that was fitted earlier."""
        settings = self.settings
        suite.alpha = settings.alpha or suite.alpha
        foreign = suite.provenance.get("token") != self.token
        if layout := saved_layout(suite):
            reader = Reader(runner.module, layout, settings.hints.pool)
        else:
            task = suite.task if "logits" in suite.fitted.example else None
            reader = probe_together(runner, sources.evaluated()[0], task)
            self._bind(suite, reader, trained=False)
        if suite.profile and settings.feature_importance is not None:
            suite.profile = make_profile(settings, reader, suite.profile.reference)
        held_out = None
        if not suite.calibration or (foreign and settings.calibration_data is not None):
            with ranks.together():
                held_out = sources.calibration()
        return self._calibrated(runner, Ready(suite, reader), held_out)

    def _calibrated(self, runner: Runner, ready: Ready, source: Source | None) -> Ready:
        if source is None:
            return ready
        findings = tally_source(runner, source, ready.reader, ready.suite, "id")
        with ranks.together():
            calibrate(ready.suite, findings[0])
        return ready._replace(calibration=(source, findings))
