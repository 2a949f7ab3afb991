"""Models that choose a class for each pixel."""

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from lightning_ood.functional.entropy import two_sided
from lightning_ood.model.layout import Layout, Reading
from lightning_ood.model.trace import Prediction, Trace
from lightning_ood.rows import Rows
from lightning_ood.tasks.base import Task
from lightning_ood.tasks.targets import Clues, Targets

_PIXELS_PER_IMAGE = 64


class Segmentation(Task):
    name = "segmentation"
    softmax = dense = True

    def matches(self, clues: Clues) -> bool:
        maps = clues.prediction.ndim > 3 and clues.targets.ndim > 2
        return maps and clues.whole and not (clues.beyond_unit and clues.prediction.shape[1] == 1)

    def locate(self, layout: Layout, prediction: Prediction, trace: Trace) -> None:
        layout.layer = None
        layout.output = prediction.path, trace.form_of(prediction.values, softmax=True)

    def read(self, reading: Reading) -> Rows:
        return Rows(self, logits=two_sided(reading.prediction, 1))

    def targets(
        self, given: Tensor, rows: Rows, outputs: int, ood_label: float, ignore_index: int
    ) -> Targets:
        maps = given.squeeze(1) if given.ndim == rows.logits.ndim else given
        self._require_fitting(maps.ndim == rows.logits.ndim - 1, given, rows, outputs)
        unknown = maps == ood_label
        ignored = (maps == ignore_index) | (maps < 0) | ((maps == 255) & (outputs <= 255))
        odd = (maps >= outputs) & ~ignored & ~unknown
        return Targets(maps.long(), unknown, ignored & ~unknown, odd)

    def reference_rows(self, rows: Rows, targets: Targets | None) -> Rows:
        """A fixed number of ID pixels from each image, so that all images weigh the same."""
        if "logits" not in rows:
            raise ValueError(f"The task {self.name!r} needs `logits=`, as [rows, classes, ...].")
        logits = rows.logits.flatten(2)
        usable = torch.ones_like(logits[:, 0])
        if (kept := self.counted(rows, targets)) is not None:
            kept = kept if targets is None else kept & ~targets.unknown
            usable = interpolate(kept[:, None].float(), rows.logits.shape[2:]).flatten(1)
        counts = usable.long().cumsum(1)
        # The golden ratio spreads the pixels evenly, without aliasing against an image's width.
        spread = torch.arange(_PIXELS_PER_IMAGE, device=logits.device) * 0.6180339887 % 1
        chosen = torch.searchsorted(counts, (spread * counts[:, -1:]).long(), right=True)
        chosen = chosen.clamp_max(logits.shape[2] - 1)[:, None].expand(-1, logits.shape[1], -1)
        real = torch.ones_like(chosen[:, 0], dtype=torch.bool) if self.padded else None
        return rows.replace(logits=logits.gather(2, chosen), real=real)[counts[:, -1] > 0]

    def aligned(self, rows: Rows, targets: Targets | None) -> Rows:
        if targets is None or (size := targets.values.shape[1:]) == rows.logits.shape[2:]:
            return rows
        mode = "trilinear" if len(size) == 3 else "bilinear"
        return Rows(self, logits=interpolate(rows.logits, size, mode=mode))

    def loss(self, rows: Rows, targets: Targets) -> Tensor:
        judged = targets.judged
        wrong = (rows.predicted != targets.values) & judged
        return wrong.flatten(1).sum(1) / judged.flatten(1).sum(1)
