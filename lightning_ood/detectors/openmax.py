"""OpenMax, from the logits alone."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_ood.checks import require_count
from lightning_ood.detectors.neighbours import BankDetector
from lightning_ood.rows import Rows
from lightning_ood.statistics import FeatureBank, Statistic
from lightning_ood.statistics.sampling import keyed

_TRANSLATION = 10_000  # The paper's library shifts each tail of distances to start at this value.


class _LabelledLogits(FeatureBank):
    """A bank whose rows hold the label in column 0, followed by the logits."""

    @property
    def needs_logits(self) -> bool:
        return True

    def update(self, rows: Rows) -> None:
        table = torch.cat([rows.labels[:, None].to(rows.logits), rows.logits], 1)
        super().update(keyed(rows).replace(features=table))


@dataclass(eq=False)
class OpenMax(BankDetector):
    """The probability of an extra, unknown class (arXiv:1511.06233).

    Each top logit gives up a share to that class. The share grows with the distance between the
    row's logits and the mean logits of that logit's class, by a Weibull distribution.

    Attributes:
        tail: How many of each class's largest distances its Weibull is fitted to.
        top: How many of the largest logits give up a share.
    """

    tail: int = 25
    top: int = 10

    name = "openmax"
    needs = ("softmax", "labels")

    def __post_init__(self) -> None:
        require_count(self.tail, "tail")
        require_count(self.top, "top")

    def statistics(self) -> dict[str, Statistic]:
        require_count(self.bank_size, "bank_size")
        return {"bank": _LabelledLogits(self.bank_size)}

    def fit(self, bank: FeatureBank) -> None:
        table = bank.features()
        labels, logits, classes = table[:, 0].long(), table[:, 1:].double(), table.shape[1] - 1
        if labels.min() < 0 or labels.max() >= classes:
            raise ValueError(
                f"{self.name!r} needs labels that index the {classes} logits, but found "
                f"{int(labels.min())} to {int(labels.max())}."
            )
        counts = labels.bincount(minlength=classes)
        sums = logits.new_zeros(classes, classes).index_add_(0, labels, logits)
        self.means = sums / counts.clamp_min(1)[:, None]
        distances, order = logits.sub_(self.means[labels]).norm(dim=1).sort(descending=True)
        distances = distances[labels[order].argsort(stable=True)]
        places = torch.arange(self.tail, device=labels.device)
        is_real = places < counts[:, None]
        tails = distances[((counts.cumsum(0) - counts)[:, None] + places) * is_real]
        self.starts = tails.where(is_real, torch.inf).amin(1).where(counts > 0, 0)
        self.shapes, log_scales = _weibull(_translated_log(tails, self.starts[:, None]), is_real)
        # For a class without rows, these values make every distance count as extreme.
        self.shapes, self.log_scales = (
            self.shapes.where(counts > 0, 1e3),
            log_scales.where(counts > 0, -1),
        )

    def score(self, rows: Rows) -> Tensor:
        logits, count = rows.logits, min(self.top, len(self.means))
        top, classes = logits.topk(count)
        distances = (logits[:, None] - self.means[classes]).square().sum(2).sqrt()
        logs = _translated_log(distances, self.starts[classes]) - self.log_scales[classes]
        beyond = 1 - (-(self.shapes[classes] * logs).clamp_max(10).exp()).exp()
        shares = top * beyond * torch.arange(count, 0, -1).to(top) / count
        revised = logits.scatter(1, classes, top - shares)
        return torch.cat([shares.sum(1, keepdim=True), revised], 1).softmax(1)[:, 0]


def _translated_log(distances: Tensor, starts: Tensor) -> Tensor:
    """`log(translated distance / _TRANSLATION)`, in float64 so that close distances stay apart."""
    ratios = ((distances - starts).double() / _TRANSLATION).clamp_min(-0.5)
    return (1 + ratios).log().to(distances)


def _weibull(logs: Tensor, is_real: Tensor) -> tuple[Tensor, Tensor]:
    """The maximum-likelihood shape and log scale for each row of log samples, by bisection."""
    counts = is_real.sum(1)
    means = (logs * is_real).sum(1) / counts
    low, high = torch.zeros_like(means), torch.full_like(means, 18.0)  # Bounds on log(shape).
    for _ in range(40):
        shapes = ((low + high) / 2).exp()
        tilted = (shapes[:, None] * logs).where(is_real, -torch.inf)
        is_steep = (tilted.softmax(1) * logs).sum(1) - means > 1 / shapes
        low, high = low.where(is_steep, shapes.log()), shapes.log().where(is_steep, high)
    return shapes, (tilted.logsumexp(1) - counts.log()) / shapes
