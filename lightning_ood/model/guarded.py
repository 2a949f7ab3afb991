"""A model that says, beside each output, whether to trust it."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import _register_namedtuple

from lightning_ood.checks import working_device
from lightning_ood.detectors.catalogue import COMBINED
from lightning_ood.model.binding import layout_without_data, require_same_weights
from lightning_ood.model.fingerprint import weights
from lightning_ood.model.hints import Hints
from lightning_ood.model.hooks import is_compiled, uncompiled
from lightning_ood.model.layout import Pool
from lightning_ood.model.reader import Reader
from lightning_ood.scoring import per_row
from lightning_ood.suite import DetectorSuite


class Guarded(NamedTuple):
    output: Any
    p_value: Tensor
    is_ood: Tensor


# `torch.export.save` refuses a named tuple that is not registered, and has no public way to do it.
_register_namedtuple(Guarded, serialized_type_name="lightning_ood.Guarded")


class GuardedModel(nn.Module):
    """`guarded(x)` gives the model's output, each row's p-value, and whether it is OOD.

    It puts the model in eval mode. Threads may share it, and `torch.export` takes it with a
    dynamic batch size. A row whose features are not finite is flagged.

    Args:
        model: With the weights that the suite was fitted on, in any precision.
        suite: A calibrated suite.
        alpha: The share of ID rows to flag; by default the suite's.
        head: For a suite fitted by hand without a head: the layer whose input it was fitted on.
        layer: Or the layer whose output it was fitted on; `""` is the model itself.
        pool: As the callback's, if that was a function, or for a suite fitted by hand.
        adapt: What the callback's `forward=` did to the model's output, if the suite reads that.
    """

    def __init__(
        self,
        model: nn.Module,
        suite: DetectorSuite,
        alpha: float | None = None,
        *,
        head: str | None = None,
        layer: str | None = None,
        pool: Pool | None = None,
        adapt: Callable[[Any], Any] | None = None,
    ) -> None:
        super().__init__()
        self.model = model
        self.alpha = suite.usable_alpha(alpha)
        require_same_weights(model, suite)
        layout = layout_without_data(model, suite, Hints(None, head, layer, pool))
        if suite.provenance and layout.output and layout.source is None and adapt is None:
            raise ValueError(
                "The suite reads an output that the callback's `forward=` made from the model's. "
                "Pass that step as `adapt=lambda output: ...`."
            )
        self.reader = Reader(model, layout, pool, adapt)
        self.compiled = is_compiled(model)
        self.suite = suite
        self._checked_at = 0
        self._follow_model()
        self.eval()

    def forward(self, *args: Any, **kwargs: Any) -> Guarded:
        exporting = torch.compiler.is_exporting()
        if self.model.training:
            raise ValueError(
                "The model is in training mode, where its scores differ. Call `eval()`."
            )
        if not exporting:
            self._check_weights()
        with uncompiled if self.compiled and not exporting else nullcontext():
            output, rows = self.reader.run(partial(self.model, *args, **kwargs), [args, kwargs])
        fit = self.suite.fitted
        p_value = self.suite.p_value_of(per_row(fit.score(fit.conform(rows)))[COMBINED])
        return Guarded(output, p_value, p_value <= self.alpha)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._check_weights()
        super()._apply(fn, recurse)
        self._follow_model()
        return self

    def _follow_model(self) -> None:
        """The suite takes the model's device, but keeps its own precision."""
        tensors = [tensor for _, tensor in weights(self.model)]
        self.suite = self.suite.to(working_device(tensors[0].device) if tensors else "cpu")
        self._watched = [tensor for tensor in tensors if not tensor.is_inference()]
        self._checked_at = self._changes()

    def _check_weights(self) -> None:
        if self._changes() != self._checked_at:
            require_same_weights(self.model, self.suite)
            self._checked_at = self._changes()

    def _changes(self) -> int:
        """Grows with every in-place change of the weights, such as `load_state_dict`."""
        return sum(tensor._version for tensor in self._watched)
