"""The Metrics that are a mean over rows."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from lightning_ood.checks import Array, as_float, require_count
from lightning_ood.functional.density import Bandwidth, Kernels, as_points, check_bandwidth
from lightning_ood.functional.entropy import entropy_score
from lightning_ood.functional.gaussian import JITTER, checked_whitening, whitened_distance
from lightning_ood.functional.typicality import Prediction, excess_surprise
from lightning_ood.metrics.base import MergingMetric, State
from lightning_ood.private import changes_to

T = TypeVar("T")


class MeanOverRows(MergingMetric):
    def __init__(self, *options: object, **kwargs: Any) -> None:
        super().__init__(["totals"], (type(self).__name__, options), **kwargs)

    def _keep(self, batch: State, values: Tensor) -> None:
        total = values.sum(dtype=torch.float64)
        batch["totals"] = [torch.stack([total, torch.full_like(total, len(values))])]

    def _merge(self, first: State, second: State) -> State:
        totals = first["totals"] + second["totals"]
        return {"totals": [totals[0] + totals[1]] if len(totals) == 2 else totals}

    def _evaluate(self, state: State) -> Tensor:
        if not state["totals"]:
            raise ValueError(f"{type(self).__name__} has no rows. Call `update` before `compute`.")
        total, count = state["totals"][0]
        return total / count


class _Derived(Generic[T]):
    """Caches the value derived from an argument that usually stays the same between batches."""

    def __init__(self) -> None:
        self._last: tuple[Any, int | None, Tensor, T] | None = None

    def __call__(self, argument: Array, name: str, derive: Callable[[Tensor], T]) -> T:
        tensor = as_float(argument, name)
        # On a GPU, comparing values would force a sync, so check the version counter first.
        counted = isinstance(argument, Tensor) and not (argument.is_cpu or argument.is_inference())
        version = changes_to(argument) if counted else None  # type: ignore[arg-type]
        if self._last is not None:
            last, last_version, values, derived = self._last
            if counted and last is argument and last_version == version:
                return derived
            if (values.device, values.dtype) == (tensor.device, tensor.dtype) and values.equal(
                tensor
            ):
                self._last = argument if counted else None, version, values, derived
                return derived
        self._last = argument if counted else None, version, tensor.clone(), derive(tensor)
        return self._last[3]

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()


class MahalanobisDistance(MeanOverRows):
    """The mean [`mahalanobis_distance`][lightning_ood.functional.mahalanobis_distance].

    A covariance is factorised once, for as long as its values stay the same.
    """

    def __init__(self, jitter: float = JITTER, **kwargs: Any) -> None:
        super().__init__(jitter, **kwargs)
        self.jitter = jitter
        self._whitening: _Derived[Tensor] = _Derived()

    def update(self, x: Array, mean: Array, cov: Array) -> None:
        for name, argument in (("mean", mean), ("cov", cov)):
            self._require_not_resampled(argument, name, "Pass it as a NumPy array.")
        with self._updating() as batch:
            whitening = self._whitening(cov, "cov", lambda cov: checked_whitening(cov, self.jitter))
            self._keep(batch, whitened_distance(x, mean, whitening))


class KernelDensityScore(MeanOverRows):
    """The mean log of [`kernel_density_score`][lightning_ood.functional.kernel_density_score]."""

    higher_is_better = True

    def __init__(self, bandwidth: Bandwidth = "scott", **kwargs: Any) -> None:
        check_bandwidth(bandwidth)
        super().__init__(bandwidth, **kwargs)
        self.bandwidth = bandwidth
        self._kernels: _Derived[Kernels] = _Derived()

    def update(self, x_test: Array, x_reference: Array) -> None:
        self._require_not_resampled(x_reference, "x_reference", "Pass it as a NumPy array.")
        with self._updating() as batch:
            kernels = self._kernels(x_reference, "x_reference", self._fit)
            x = as_points(x_test, "x_test", len(kernels.centre))
            self._keep(batch, kernels.log_density(x.to(kernels.centre.device)))

    def _fit(self, reference: Tensor) -> Kernels:
        return Kernels.fit(as_points(reference, "x_reference"), self.bandwidth)


class EntropyScore(MeanOverRows):
    """The mean [`entropy_score`][lightning_ood.functional.entropy_score]."""

    def __init__(self, bins: int = 10, differential: bool = True, **kwargs: Any) -> None:
        require_count(bins, "bins")
        super().__init__(bins, differential, **kwargs)
        self.bins = bins
        self.differential = differential

    def update(self, samples: Array) -> None:
        with self._updating() as batch:
            self._keep(batch, entropy_score(samples, self.bins, self.differential))


class TypicalityScore(MeanOverRows):
    """[`typicality_score`][lightning_ood.functional.typicality_score] of all rows as one set."""

    higher_is_better = False

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)

    def update(self, prediction: Prediction, x: Array) -> None:
        with self._updating() as batch:
            self._keep(batch, excess_surprise(prediction, x))

    def _evaluate(self, state: State) -> Tensor:
        return super()._evaluate(state).abs()
