"""The task interface. Its defaults are those of a model that gives logits for each input."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor

from lightning_ood import detectors
from lightning_ood.checks import require_choice
from lightning_ood.detectors import Detector
from lightning_ood.functional.entropy import categorical_entropy, split_entropy, two_sided
from lightning_ood.functional.numerics import logsumexp
from lightning_ood.model.batches import usual_targets
from lightning_ood.model.layout import Layout, Reading
from lightning_ood.model.trace import Prediction, Trace
from lightning_ood.rows import ABSENT, Rows
from lightning_ood.statistics.sampling import SMALL_BANK
from lightning_ood.tasks.targets import LABELS_HINT, Clues, Targets

TASKS: dict[str, "Task"] = {}


def task_named(name: str) -> "Task":
    require_choice(name, "task", TASKS)
    return TASKS[name]


class Task:
    """Everything that depends on the kind of model. A subclass with a `name` registers itself."""

    name: ClassVar[str]
    has_logits: ClassVar[bool] = True
    softmax: ClassVar[bool] = False
    """Whether the logits are of mutually exclusive classes."""
    labelled: ClassVar[bool] = False
    """Whether the target is one class for each row, which detectors may use."""
    dense: ClassVar[bool] = False
    """Whether the model predicts at each pixel or token, so a logit detector gives a map."""
    padded: ClassVar[bool] = False
    """Whether some of a dense task's positions may be padding."""
    predicts: ClassVar[bool] = True
    """Whether the rows hold the model's output, and not only features."""

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            TASKS[cls.name] = cls()

    # Finding and reading the model's output

    def matches(self, clues: Clues) -> bool:
        """Whether a batch like this is surely of this task."""
        return False

    def locate(self, layout: Layout, prediction: Prediction, trace: Trace) -> None:
        """Fill in the layout's heads and outputs."""
        layout.set_heads(prediction.calls, trace.calls)
        if not prediction.calls or prediction.is_adjusted:
            layout.output = prediction.path, trace.form_of(prediction.values, self.softmax)

    def read(self, reading: Reading) -> Rows:
        members = two_sided(reading.members) if self.softmax else reading.members
        return Rows(
            self,
            features=reading.features,
            logits=members.mean(0) if reading.layout.scale is None else ABSENT,
            members=members.transpose(0, 1) if len(members) > 1 else ABSENT,
        )

    # Targets

    def find_targets(self, batch: Any, get_labels: Callable[[Any], Any] | None) -> Any:
        """What the batch holds as targets, or None."""
        return (get_labels or usual_targets)(batch)

    def targets(
        self, given: Tensor, rows: Rows, outputs: int, ood_label: float, ignore_index: int
    ) -> Targets:
        """Parse a batch's targets, and mark those that are OOD, ignored or invalid."""
        table = given.reshape(*given.shape[:1], -1)
        self._require_fitting(table.shape[-1] in self.target_widths(outputs), given, rows, outputs)
        unknown, ignored = (table == ood_label).all(1), (table == ignore_index).all(1)
        values, odd = self.parse(table, rows)
        return Targets(values, unknown, ignored & ~unknown, odd & ~ignored & ~unknown)

    def _require_fitting(self, fits: bool, given: Tensor, rows: Rows, outputs: int) -> None:
        if not fits or given.shape[:1] != (len(rows),):
            raise ValueError(
                f"Targets of shape {list(given.shape)} do not fit {len(rows)} rows of {outputs} "
                f"outputs for the task {self.name!r}. {LABELS_HINT}, or set `task=`. "
                "A predicted variance must come apart from the mean, as a pair from `forward=`."
            )

    def target_widths(self, outputs: int) -> Collection[int]:
        return (outputs,)

    def parse(self, table: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
        """The values of a `[rows, width]` table of targets, and which rows are invalid."""
        return table.to(rows.dtype), table.new_zeros(len(table)).bool()

    def reference_rows(self, rows: Rows, targets: Targets | None) -> Rows:
        """The rows to fit detectors on: all but those with an OOD or ignored target."""
        if targets is None or not (dropped := targets.unknown | targets.ignored).any():
            return rows
        return rows[~dropped]

    def counted(self, rows: Rows, targets: Targets | None) -> Tensor | None:
        """The mask of a dense task's positions that count in results, or None for all."""
        return None if targets is None else ~targets.ignored

    def aligned(self, rows: Rows, targets: Targets | None) -> Rows:
        """The rows resized, if need be, to have one prediction for each target."""
        return rows

    def prediction(self, rows: Rows) -> Tensor | None:
        """Each row's predicted class or value, or None if that is not one number."""
        return None

    def loss(self, rows: Rows, targets: Targets) -> Tensor | None:
        """Each row's error, for selective risk. It is NaN where the row has no target."""
        return None

    def measures(self, rows: Rows, targets: Targets | None) -> dict[str, Tensor]:
        """Further values for each row, whose means go through `summary` and are logged."""
        return {}

    def summary(self, means: Mapping[str, float], targets_agree: bool) -> Mapping[str, float]:
        return means

    # Detectors

    def default_detectors(self, available: Collection[str]) -> list[Detector]:
        """The default novelty detectors. The suite drops any whose needs are not met."""
        if "features" not in available:
            return [detectors.MaxLogit(), detectors.Entropy()]
        nearest = detectors.KNN(bank_size=SMALL_BANK)
        if "labels" in available:
            gaussian: Detector = detectors.RelativeMahalanobisPlusPlus(0.05)
        elif "logits" in available:
            gaussian = detectors.MahalanobisPlusPlus(0.05)
        else:
            return [nearest]
        return [gaussian, nearest, detectors.FDBD(), self.confidence_detector()]

    def view_detectors(self, views: Sequence[str]) -> list[Detector]:
        """Further novelty detectors that read `views`, which are ordered by depth."""
        return []

    def confidence_detector(self) -> Detector:
        return detectors.GEN()

    def energy(self, logits: Tensor) -> Tensor:
        return -logsumexp(logits)

    def entropy(self, rows: Rows, temperature: float) -> Tensor:
        return categorical_entropy(rows.log_probabilities(temperature))

    def disagreement(self, members: Tensor) -> Tensor:
        """Each row's epistemic uncertainty, from an ensemble's `[members, rows, outputs]`."""
        return split_entropy(members).epistemic
