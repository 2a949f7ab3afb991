"""Finding or making a fit for the model's present weights, and never using a stale one."""

import json
import uuid
from collections.abc import Iterable
from functools import cache, partial
from typing import Any, cast

from torch import nn

from lightning_ood import distributed
from lightning_ood.checks import NotFittedError
from lightning_ood.data.sources import Datasets
from lightning_ood.detectors.component import Component
from lightning_ood.engine.calibration import calibrate
from lightning_ood.engine.core import Engine, Lessons
from lightning_ood.engine.options import Options
from lightning_ood.engine.reference import fit_on, make_profile, provenance
from lightning_ood.engine.rehearsal import reader_by_hand
from lightning_ood.engine.scoring import Fitted
from lightning_ood.fits import files
from lightning_ood.fits.origin import data_digests, leaves_out_the_same
from lightning_ood.model.binding import require_same_weights, saved_layout
from lightning_ood.model.layout import Layout
from lightning_ood.model.weights import Fingerprint, differences
from lightning_ood.suite import schema, storage
from lightning_ood.suite.suite import DetectorSuite, as_tree, fit_of, from_tree
from lightning_ood.suite.tuning import untuned


class FitCache:
    """Looks up fits by weights, in memory and then in files. Every rank must make the same calls.

    Attributes:
        suite: The fit that was last found or made.
        task: The task's name, as the rehearsal at the start of training found it.
    """

    def __init__(self, options: Options, given: DetectorSuite | storage.Path | None) -> None:
        if given is not None and not isinstance(given, DetectorSuite):
            given = DetectorSuite.load(given, options.own_classes)
        self._options = options
        self._given = self.suite = given and given.to(fit_of(given).device)
        self.task: str | None = None
        self.lessons = Lessons()
        self._token = uuid.uuid4().hex  # Marks the fits that were made from this cache's data.

    def forget(self) -> None:
        """Drop the fit and the lessons before a new training run, whose data may differ."""
        self._given = self.suite = self.task = None
        vars(self.lessons).update(vars(Lessons()))
        self._token = uuid.uuid4().hex

    def state(self) -> dict[str, Any]:
        return {"suite": self.suite and as_tree(self.suite), "token": self._token}

    def restore(self, state: dict[str, Any]) -> None:
        own = self._options.own_classes
        if self._given:
            own += [*self._given.detectors.values(), untuned(fit_of(self._given)).combiner]
        if state["token"] != self._token:
            self.forget()
        self._token = state["token"]
        self.suite = state["suite"] and from_tree(DetectorSuite, state["suite"], own)

    def find(
        self, engine: Engine, data: Datasets, folders: Iterable[str] = (), name: str = ""
    ) -> Fitted | None:
        """A fit for the present weights: in memory, or in a file of this name in these folders."""
        model, weights = engine.runtime.model, engine.weights()
        digests = cache(partial(data_digests, engine, data, self._token))

        def is_for_this_data(made: schema.Provenance | None) -> bool:
            """A fit from training needs only the same weights. Any other needs the same data."""
            if made is None or made["trained"] or not digests():
                return True
            return bool(made["data"]) and all(map(str.__eq__, made["data"], digests()))

        suite = self._remembered(model, weights)
        if suite is not None and self._given is None and not is_for_this_data(suite.provenance):
            suite = None
        if suite is None:
            with distributed.together():  # Only rank 0 looks, as other nodes may not see its files.
                fits = files.saved_fits(folders, name) if distributed.is_first() else ()
                serving = [(p, h["provenance"]) for p, h in fits if self._serves(h, model, weights)]
            for path, made in distributed.from_rank(serving):
                if is_for_this_data(made):
                    suite = self._load(path)
                    break
        if suite is None:
            return None
        fitted = self._adopt(engine, data, suite.to(engine.runtime.device))
        self.suite = fitted.suite
        return fitted

    def make(self, engine: Engine, data: Datasets, trained: bool) -> Fitted:
        """Fit and calibrate anew. `trained` says that this run has trained these weights."""
        with distributed.together():
            reference, held_out, outliers = data.reference(), data.calibration(), data.tuning()
        if reference is None:
            raise NotFittedError(
                "OODCallback has no fit for these weights, and no data to make one from. Pass "
                "`reference_data=` (the training data) with `calibration_data=`; or the "
                "`ckpt_path=` beside which training saved a fit with the same options; or "
                "`suite=`, the path of such a fit."
            )
        fitted = fit_on(engine, reference, engine.probe_source(reference, self.task))
        digests = [] if trained else data_digests(engine, data, self._token)
        fitted.suite.provenance = provenance(engine, fitted.reader, self._token, trained, digests)
        fitted = calibrate(engine, fitted, held_out, reference, outliers)
        self.suite = fitted.suite
        return fitted

    def _remembered(self, model: nn.Module, weights: Fingerprint) -> DetectorSuite | None:
        """The last fit or the user's `suite=`, if either is for these weights."""
        known = self.suite.provenance if self.suite else None
        if known and not differences(known["weights"], weights):
            return self.suite
        if self._given is None:
            return None
        try:
            require_same_weights(model, self._given)
            if self.suite and not self._given.provenance:
                require_same_weights(model, self.suite)  # The first use bound it to weights.
        except ValueError:
            if self._options.reference_data is None:
                raise
            return None
        return self._given

    def _load(self, path: str) -> DetectorSuite:
        with distributed.together():
            tree = storage.read(path) if distributed.is_first() else None
        tree = distributed.from_rank(tree)
        return from_tree(DetectorSuite, cast(schema.SavedSuite, tree), self._options.own_classes)

    def _serves(self, header: schema.SavedSuite, model: nn.Module, weights: Fingerprint) -> bool:
        """Whether a saved fit is for these weights, and agrees with every option that was given."""
        options, made = self._options, header["provenance"]
        if made is None or differences(made["weights"], weights):
            return False
        return (
            (options.reference_data is None or made["token"] == self._token)
            and leaves_out_the_same(made, options)
            and options.hints.allows(Layout.from_state(made["layout"]), model)
            and (options.detectors is None or _are(options.detectors, header["wanted"] or []))
            and (options.combiner is None or _are([options.combiner], [header["rule"]]))
        )

    def _adopt(self, engine: Engine, data: Datasets, suite: DetectorSuite) -> Fitted:
        """Apply the options to a suite that was fitted earlier."""
        options = self._options
        foreign = not suite.provenance or suite.provenance["token"] != self._token
        if layout := saved_layout(suite):
            reader = engine.reader(layout, fit_of(suite).detectors.values())
        else:
            reader = reader_by_hand(engine, suite, data.evaluated()[0])
            suite.provenance = provenance(engine, reader, self._token)
        if suite.profile and options.feature_importance is not None:
            suite.profile = make_profile(options, reader, suite.profile.reference)
        held_out = outliers = None
        is_new = foreign and not (options.calibration_data is None and options.tuning_data is None)
        if is_new or not suite.calibration or options.per_class not in (None, suite.per_class):
            with distributed.together():
                held_out, outliers = data.calibration(), data.tuning()
        return calibrate(engine, Fitted(suite, reader), held_out, outliers=outliers)


def _are(given: Iterable[Component], saved: list[schema.SavedComponent]) -> bool:
    """Whether components match the saved ones. Options newer than the file count as defaults."""

    def as_in_a_header(component: Component) -> Any:
        return json.loads(json.dumps(schema.save_component(component), default=lambda _: None))

    given = list(given)
    return len(given) == len(saved) and all(
        as_in_a_header(ours)["kind"] == theirs["kind"]
        and as_in_a_header(ours) == as_in_a_header(ours.from_state(theirs["state"]))
        for ours, theirs in zip(given, saved, strict=True)
    )
