"""A `Fit`: fitted detectors that score rows together, and their calibration."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_ood.checks import NotFittedError, require_choice
from lightning_ood.detectors import Detector
from lightning_ood.detectors.catalogue import COMBINED
from lightning_ood.detectors.logits import Tempered
from lightning_ood.functional.calibration import drift_among, fit_temperature, p_value_among
from lightning_ood.functional.dependence import serial_dependence
from lightning_ood.functional.guarantees import class_keys, p_value_in_class, rows_needed
from lightning_ood.functional.numerics import exact, sort
from lightning_ood.functional.ties import find_ties, snapped
from lightning_ood.rows import INPUT, Head, Rows
from lightning_ood.statistics.base import moved
from lightning_ood.statistics.seen import Seen, held_out
from lightning_ood.suite.combine import Combiner, MeanOfScores, fit_combiner
from lightning_ood.suite.detect import Scores, detect, per_row

INPUT_ARGUMENT = f"views[{INPUT!r}]"
"""The key in `Fit.names` of the model's input."""
TUNED_ON = "tuned on"
"""The key in `Fit.seen` of the hashes of the inputs that tuning learned from."""


class Traits(NamedTuple):
    """What calibration records about one score, apart from its sorted values."""

    dependence: float
    """How many consecutive calibration rows are worth one independent row."""
    ties: Tensor
    """The score's tied values, as `find_ties` gives them."""
    by_class: Tensor | None = None
    """The rows' sorted `class_keys`, where p-values are taken within each predicted class."""

    @classmethod
    def of(cls, scores: Tensor, least_scale: float) -> "Traits":
        ties = find_ties(scores, least_scale)
        return cls(serial_dependence(snapped(scores, ties).cpu().numpy()), ties)


class Fallback(NamedTuple):
    """The combiner and calibration for rows that come without views. The fields are as in `Fit`."""

    combiner: Combiner
    calibration: Scores
    traits: dict[str, Traits]

    @classmethod
    def uncalibrated(cls, combiner: Combiner) -> "Fallback":
        return cls(combiner, {}, {})

    def to(self, device: torch.device | str) -> "Fallback":
        return Fallback(self.combiner.to(device), *moved((self.calibration, self.traits), device))


class Fit(NamedTuple):
    """All that scoring needs. It never changes, so threads can share it."""

    detectors: dict[str, Detector]
    head: Head | None
    example: Rows
    """An empty `Rows` with the reference's columns, widths, dtype and device."""
    combiner: Combiner
    calibration: Scores
    """The calibration rows' sorted scores, by the score's name. Empty until `calibrated`."""
    traits: dict[str, Traits]
    seen: Seen
    """Hashes of the reference rows. They stay on the CPU."""
    names: dict[str, list[str]]
    """The column names of each argument that was a DataFrame."""
    fallback: Fallback | None = None

    @property
    def device(self) -> torch.device:
        return self.example.device

    @property
    def tempered(self) -> list[Tempered]:
        """The detectors whose temperature is fitted during calibration."""
        return [d for d in self.detectors.values() if isinstance(d, Tempered) and d.fit_temperature]

    def to(self, device: torch.device | str) -> "Fit":
        return self._replace(
            detectors={name: detector.to(device) for name, detector in self.detectors.items()},
            head=self.head and self.head.to(device),
            example=self.example.to(device),
            combiner=self.combiner.to(device),
            calibration=moved(self.calibration, device),
            traits=moved(self.traits, device),
            fallback=self.fallback and self.fallback.to(device),
        )

    def without_views(self) -> "Fit":
        """The fit with only the detectors that read no view, or unchanged if there are none."""
        if self.fallback is None:
            return self
        own = {name: each for name, each in self.detectors.items() if each.view is None}
        return Fit(
            own, self.head, self.example.replace(views={}), *self.fallback, self.seen, self.names
        )

    def only(self, name: str) -> "Fit":
        """The fit with just the detectors that the score `name` needs."""
        if (detector := self.detectors.get(name)) is None:
            return self
        alone = MeanOfScores.of_raw_scores([detector], self.device)
        return self._replace(detectors={name: detector}, combiner=alone, fallback=None)

    def conform(self, rows: Rows) -> Rows:
        """Keep only the fit's columns, and raise if one is missing or has another width."""
        example, spare = self.example, {"logits"} if self.head else set()
        if not any("features" in d.needs and d.view is None for d in self.detectors.values()):
            spare |= {"features"} if "logits" in rows or not self.head else set()
        for name, column in example.columns.items():
            if name not in rows.columns and name not in spare:
                raise ValueError(f"The suite was fitted with `{name}=`, so it needs them here too.")
            shape = rows.columns.get(name, column).shape[1 : column.ndim]
            if shape != column.shape[1:]:
                raise ValueError(
                    f"`{name}` has rows of width {list(shape)}, but the suite was fitted on width "
                    f"{list(column.shape[1:])}. Pass the same layer of the same model."
                )
        columns = {name: getattr(rows, name) for name in example.columns if name in example}
        views = {name: rows.views[name] for name in example.views}
        return Rows(example.task, **columns, views=views, labels=rows.labels)

    @exact()
    def score(self, rows: Rows, *, checked: bool = False) -> Scores:
        """Float32 scores by name, on the rows' device.

        A non-finite row scores infinity. Rows that were `checked` to be finite skip that pass.
        """
        scores = detect(self.detectors.values(), rows, self.head, self.example, checked)
        joined = self._join(per_row(scores) if self.example.views else scores)
        return (
            scores | joined if rows.device == self.device else moved(scores | joined, rows.device)
        )

    @exact()
    def calibrated(
        self,
        scores: Mapping[str, Tensor],
        rows: Rows | None,
        predicted: Tensor | None = None,
        relearn: bool = False,
    ) -> "Fit":
        """This fit, calibrated on one score a row in the data's order. Reference rows are dropped.

        `rows` has the rows' hashes or values, and their logits and labels if a temperature is
        fitted. With `predicted`, p-values are taken within each class. `relearn` refits the
        combiner on half of the rows, as is needed after the scores' scales have changed.
        """
        fit, table = self, moved(dict(scores), self.device)
        rows = Rows() if rows is None else rows
        classes = moved(predicted, self.device)
        if rows.columns and not (usable := held_out(rows, self.seen)).all():
            rows = rows[usable.to(rows.device)]
            table, classes = _among(usable.to(self.device), table, classes)
        if self.tempered or relearn:
            spent, kept = split_off(len(table[COMBINED]), self.device)
            if self.tempered:
                fit = self._with_temperatures(
                    table, rows.to(self.device).with_logits(self.head), spent
                )
            fit = fit._recombined(_among(spent, table, None)[0])
            table, classes = _among(kept, {n: table[n] for n in fit.detectors}, classes)
        if fit.fallback is not None:
            plain = fit.without_views()
            own = {name: table[name] for name in plain.detectors}
            plain = plain._summarising(own | plain.combiner(own), classes)
            fit = fit._summarising(table, classes)
            # A detector scores the same with or without views, so store its scores once.
            shared = plain.calibration | {name: fit.calibration[name] for name in own}
            return fit._replace(fallback=Fallback(plain.combiner, shared, plain.traits))
        return fit._summarising(table, classes)

    def _summarising(self, table: Scores, classes: Tensor | None) -> "Fit":
        """The fit with the calibration and the traits that these scores give."""
        # A tie at 0 has no scale of its own. Joined scores have scale 1, except a lone detector's.
        scales = {name: 50 * each.least_spread for name, each in self.detectors.items()}
        joined = scales[self.combiner.names[0]] if len(self.combiner.names) == 1 else 1.0
        traits = {name: Traits.of(table[name], scales[name]) for name in self.detectors}
        if not self.example.task.dense:
            table = table | self._replace(traits=traits)._join(table)
        traits |= {name: Traits.of(s, joined) for name, s in table.items() if name not in traits}
        table = {name: snapped(scores, traits[name].ties) for name, scores in table.items()}
        calibration = {name: sort(scores) for name, scores in table.items()}
        if classes is not None:
            for name, scores in table.items():
                keys = sort(class_keys(scores, calibration[name], classes))
                traits[name] = traits[name]._replace(by_class=keys)
        return self._replace(calibration=calibration, traits=traits)

    def _join(self, scores: Scores) -> Scores:
        """Combine scores after restoring ties, as a combiner may amplify rounding errors."""
        if self.traits and not self.example.task.dense:
            scores = {n: snapped(scores[n], self.traits[n].ties) for n in self.combiner.names}
        return self.combiner(scores)

    def _recombined(self, scores: Scores) -> "Fit":
        def relearned(rule: Combiner, detectors: dict[str, Detector]) -> Combiner:
            counted = {name: scores[name] for name in rule.names if name in detectors}
            return fit_combiner(rule, detectors.values(), counted, self.device)

        fit = self._replace(combiner=relearned(self.combiner, self.detectors))
        if self.fallback is None:
            return fit
        plain = self.without_views()
        return fit._replace(
            fallback=Fallback.uncalibrated(relearned(plain.combiner, plain.detectors))
        )

    def _with_temperatures(self, scores: Scores, rows: Rows, spent: Tensor) -> "Fit":
        """The fit with temperatures learned on the rows at `spent`. Updates `scores` in place."""
        if "labels" not in rows or not rows.task.softmax or len(rows) < 8:
            raise ValueError(
                f"{self.tempered[0].name!r} has `fit_temperature=True`, which needs a classifier "
                "and 8 or more calibration rows with `labels`."
            )
        fit = self.to(self.device)
        for detector in fit.tempered:
            detector.temperature = fit_temperature(rows.logits[spent], rows.labels[spent])
            scores[detector.name] = detector.score(rows).float()
        return fit

    def calibration_of(self, name: str) -> Tensor:
        require_choice(name, "detector", self.calibration or [*self.detectors, COMBINED])
        if not self.calibration:
            raise NotFittedError(
                "The suite is not calibrated. Call `calibrate` on held-out ID rows first, or give "
                "the callback validation or `calibration_data`."
            )
        return self.calibration[name]

    @property
    def per_class(self) -> bool:
        return any(each.by_class is not None for each in self.traits.values())

    @exact()
    def predicted(self, rows: Rows) -> Tensor:
        return rows.with_logits(self.head).predicted

    def p_value(
        self, scores: Tensor, name: str = COMBINED, predicted: Tensor | None = None
    ) -> Tensor:
        calibration, traits = self.calibration_of(name), self.traits[name]
        own = snapped(scores.to(calibration), traits.ties)
        if traits.by_class is None:
            return p_value_among(own, calibration).to(scores.device)
        if predicted is None:
            raise ValueError("The suite has `per_class=True`, so pass the `predicted=` classes.")
        classes = predicted.to(own.device)
        return p_value_in_class(own, calibration, traits.by_class, classes).to(scores.device)

    def drift_p_value(self, scores: Tensor, name: str = COMBINED) -> Tensor:
        """The p-value that a set's scores, in the data's order, are like the calibration's."""
        calibration, (dependence, ties, _) = self.calibration_of(name), self.traits[name]
        return drift_among(scores.to(calibration), calibration, dependence, ties).to(scores.device)

    def can_flag_at(self, alpha: float) -> bool:
        return len(self.calibration.get(COMBINED, ())) >= rows_needed(alpha)


def split_off(count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Split the calibration rows' indices at random: half to learn from, half to calibrate on."""
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0)).to(device)
    spent = (count + 1) // 2
    return order[:spent].sort().values, order[spent:].sort().values


def _among(chosen: Tensor, table: Scores, classes: Tensor | None) -> tuple[Scores, Tensor | None]:
    scores = {name: each[chosen] for name, each in table.items()}
    return scores, None if classes is None else classes[chosen]
