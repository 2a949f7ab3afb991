"""The base of every Metric here."""

import hashlib
import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from inspect import currentframe
from traceback import walk_stack
from typing import Any, Self

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.wrappers import BootStrapper

from lightning_ood import distributed
from lightning_ood.checks import postponing, settle, working_device
from lightning_ood.functional.numerics import exact
from lightning_ood.statistics.base import moved

State = dict[str, list[Tensor]]


class MergingMetric(Metric):
    """A Metric whose updates, `forward`, `merge_state` and sync are all one `_merge` of states.

    A state is a dict of lists of tensors, which are replaced but never changed in place. So it
    survives inference mode, can be shared within a `MetricCollection`, and may be empty on a rank.

    Args:
        names: The names of the lists in the state.
        options: The settings that decide what goes into the state. Only Metrics with equal options
            can merge, or share their state in a `MetricCollection`.
    """

    is_differentiable = False
    full_state_update = False
    options: Tensor
    _bootstrap: dict[str, Any] | None = None

    def __init__(self, names: Sequence[str], options: object, **kwargs: Any) -> None:
        # A result cached on some ranks only would leave the others waiting in the sync.
        super().__init__(**(kwargs | {"compute_with_cache": False}))
        self._names = tuple(names)
        self._verdicts: dict[str, Tensor] = {}
        for name in names:
            self.add_state(name, [])
        digest = hashlib.sha256(repr(options).encode()).digest()[:8]
        self.add_state("options", torch.tensor(list(digest)))

    @abstractmethod
    def _merge(self, first: State, second: State) -> State: ...

    @abstractmethod
    def _evaluate(self, state: State) -> Any: ...

    def _evaluate_batch(self, batch: State, earlier: State) -> Any:
        return self._evaluate(batch)

    @property
    def _state(self) -> State:
        return {name: getattr(self, name) for name in self._names}

    def _empty(self) -> State:
        return {name: [] for name in self._names}

    @contextmanager
    def _updating(self) -> Iterator[State]:
        """Yield an empty state to fill from a batch, and merge it in unless the block raises."""
        batch = self._empty()
        with exact(), postponing(self._verdicts):
            yield batch
            batch = moved(batch, "cpu") if self.compute_on_cpu else batch
            vars(self).update(self._merge(self._state, batch))

    def compute(self) -> Any:
        """The result over every update since the last reset, on all ranks."""
        settle(self._verdicts)
        with exact():
            result = self._evaluate(self._state)
        # `BootStrapper` needs results in the precision of its quantiles.
        if self._bootstrap and isinstance(quantile := self._bootstrap["quantile"], Tensor):
            return result.to(quantile.dtype)
        return result

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Update, and return the result for this batch alone."""
        earlier = self._state
        vars(self).update(self._empty())
        try:
            self.update(*args, **kwargs)
            batch = self._state
        finally:
            vars(self).update(earlier)
        with exact():
            vars(self).update(self._merge(earlier, batch))
            settle(self._verdicts)
            if self.dist_sync_on_step:
                batch, earlier = (self._across_ranks(state) for state in (batch, earlier))
            self._forward_cache = self._evaluate_batch(batch, earlier)
        return self._forward_cache

    def merge_state(self, incoming_state: dict[str, Any] | Metric) -> None:
        """Add the state of another Metric of this kind, or its `metric_state`."""
        other = incoming_state
        state = other.metric_state if isinstance(other, Metric) else other
        if "options" not in state or not torch.equal(state["options"].cpu(), self.options.cpu()):  # type: ignore[union-attr]
            raise ValueError(
                f"`incoming_state` is not from a {type(self).__name__} with the same options."
            )
        if isinstance(other, MergingMetric):
            settle(other._verdicts)
        self._absorb(state)
        self._update_count += 1

    @exact()
    def _absorb(self, state: dict[str, Any]) -> None:
        theirs = moved({name: state[name] for name in self._names}, self.device)
        vars(self).update(self._merge(moved(self._state, self.device), theirs))

    def _reduce_states(self, incoming_state: dict[str, Any]) -> None:
        """Merge a batch's state. The `Running` wrapper calls this for each batch it holds."""
        self._absorb(incoming_state)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Note whether `BootStrapper` is making this copy. Only the call stack shows that."""
        super().__setstate__(state)
        for frame, _ in walk_stack(currentframe()):
            if frame.f_code is BootStrapper.__init__.__code__:
                self._bootstrap = {"quantile": frame.f_locals.get("quantile")}

    def _require_not_resampled(self, argument: object, name: str, way_out: str) -> None:
        if self._bootstrap and isinstance(argument, Tensor):
            raise ValueError(f"`BootStrapper` resamples every tensor, and so `{name}`. {way_out}")

    def reset(self) -> None:
        vars(self).update(self._empty())  # torchmetrics clears lists in place, even shared ones.
        super().reset()
        self._verdicts = {}

    def _across_ranks(self, state: State, group: Any = None) -> State:
        with distributed.among(group or self.process_group), exact():
            with distributed.together():
                settle(self._verdicts)
                own = self._merge(self._empty(), moved(state, self.device))
            return distributed.reduced(own, self._merge, self.device)

    def _sync_dist(self, dist_sync_fn: Any = None, process_group: Any = None) -> None:
        vars(self).update(self._across_ranks(self._state, process_group))

    def _apply(self, fn: Callable[[Tensor], Tensor], exclude_state: Sequence[str] = "") -> Self:
        """Follow the parent module to a device, but not to a lower precision."""
        device = working_device(fn(torch.zeros(1, device=self.device)).device)
        super()._apply(lambda tensor: tensor.to(device))
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:  # type: ignore[override]
        """With `persistent(True)` on several ranks, state is saved only inside `sync_context`."""
        own = self._state
        partial = distributed.world_size() > 1 and not self._is_synced
        if partial and any(self._persistent.values()) and any(own.values()):
            warnings.warn(
                f"{type(self).__name__} holds only this rank's rows, so its state is saved empty. "
                "Save inside `with metric.sync_context():` to keep all ranks' rows.",
                stacklevel=2,
            )
            vars(self).update(self._empty())
        try:
            return super().state_dict(*args, **kwargs)
        finally:
            vars(self).update(own)

    def _load_from_state_dict(self, state_dict: dict, prefix: str, *args: Any) -> None:
        saved = f"{prefix}options" in state_dict
        super()._load_from_state_dict(state_dict, prefix, *args)
        if saved and distributed.rank():  # Every rank loads the same rows, which must count once.
            vars(self).update(self._empty())

    def plot(self, val: Any = None, ax: Any = None) -> Any:
        """Plot `val`, a result or a list of them, or else the current result."""
        return self._plot(val, ax)
