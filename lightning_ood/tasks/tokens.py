"""Models that predict at each token: its class, or the token after it."""

from collections.abc import Collection, Sequence

from torch import Tensor

from lightning_ood.detectors import KNN, Detector
from lightning_ood.functional.entropy import two_sided
from lightning_ood.model.layout import Layout, Reading, View
from lightning_ood.model.trace import Prediction, Trace
from lightning_ood.rows import PERPLEXITY, Rows
from lightning_ood.statistics.sampling import SMALL_BANK
from lightning_ood.tasks.generic import Generic
from lightning_ood.tasks.segmentation import Segmentation
from lightning_ood.tasks.targets import Clues, Targets


class Tokens(Segmentation):
    """A token classifier. Its tokens are scored as pixels are."""

    name = "tokens"
    padded = True

    def matches(self, clues: Clues) -> bool:
        if clues.prediction.ndim != 3 or clues.over_vocabulary:
            return False
        if not clues.labelled:
            return clues.for_each_token and clues.named_logits
        are_classes = not clues.targets.is_floating_point()
        return are_classes and clues.targets.shape[1:] == clues.prediction.shape[1:2]

    def locate(self, layout: Layout, prediction: Prediction, trace: Trace) -> None:
        if prediction.values.ndim != 3:
            raise ValueError(
                "The task 'tokens' needs logits of shape [rows, tokens, classes], found "
                f"{list(prediction.values.shape)}."
            )
        super().locate(layout, prediction._replace(values=prediction.values.flatten(0, 1)), trace)

    def read(self, reading: Reading) -> Rows:
        # A model may give anything at its padding, NaN too.
        logits = reading.prediction.where(reading.real[..., None], 0)
        return Rows(self, logits=two_sided(logits.movedim(2, 1), 1), real=reading.real)

    def targets(
        self, given: Tensor, rows: Rows, outputs: int, ood_label: float, ignore_index: int
    ) -> Targets:
        self._require_fitting(given.shape == rows.real.shape, given, rows, outputs)
        values, unknown, ignored, odd = (
            super().targets(given, rows, outputs, ood_label, ignore_index).columns.values()
        )
        return Targets(values, unknown & rows.real, ignored | ~rows.real, odd & rows.real)

    def view_detectors(self, views: Sequence[str]) -> list[Detector]:
        """kNN on the first and last views, as a few tags' logits say little of a text's topic."""
        return [_nearest_text(view) for view in dict.fromkeys([*views[:1], *views[-1:]])]

    def counted(self, rows: Rows, targets: Targets | None) -> Tensor:
        """The real tokens, even those without a label, as all count in unlabelled OOD data.

        In a row with an OOD token the unlabelled ones are left out, as they may continue its word.
        """
        if targets is None:
            return rows.real
        return rows.real & ~(targets.ignored & targets.unknown.any(1, keepdim=True))


class LanguageModel(Generic):
    """A causal language model. Its logits are reduced to each prompt's perplexity."""

    name = "language_model"

    def matches(self, clues: Clues) -> bool:
        return clues.over_vocabulary and clues.trace.is_causal(clues.path)

    def locate(self, layout: Layout, prediction: Prediction, trace: Trace) -> None:
        ids, logits = trace.token_ids, trace.outputs[prediction.path]
        makers = [step.name for step in trace.steps if step.shape == logits.shape and not step.call]
        if ids is None or logits.shape[:-1] != ids.shape or not makers:
            raise ValueError(
                "The task 'language_model' needs a model that embeds token ids and gives logits "
                f"for each of them, found {list(logits.shape)}."
            )
        # The model may rescale what its last layer gives, so the outermost module counts.
        maker = makers[-1] if layout.source is None else layout.source
        layout.views[PERPLEXITY] = View(maker, "flat", 2)

    def default_detectors(self, available: Collection[str]) -> list[Detector]:
        return [_nearest_text(None)] if "features" in available else []

    def view_detectors(self, views: Sequence[str]) -> list[Detector]:
        """kNN on the stem, which encodes the words. The last layer encodes what may follow."""
        return [_nearest_text(view) for view in views[:1]]


def _nearest_text(view: str | None) -> Detector:
    """Cosine kNN after partial whitening, or a few huge activations would rule each distance."""
    name = "knn" if view is None else f"knn_{view}"
    return KNN(
        whiten=True, shrinkage=0.5, bank_size=SMALL_BANK, name=name, view=view, evidence="novelty"
    )
