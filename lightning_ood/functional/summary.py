"""Several scores in one call."""

import warnings

from torch import Tensor
from torch.distributions import Distribution

from lightning_ood.checks import Array, as_tensor
from lightning_ood.functional.density import Bandwidth, kernel_density_score
from lightning_ood.functional.entropy import entropy_score
from lightning_ood.functional.gaussian import mahalanobis_distance
from lightning_ood.functional.typicality import Prediction, typicality_score


def ood_metrics_report(
    model_output: Prediction | None = None,
    x_test: Array | None = None,
    x_reference: Array | None = None,
    mean: Array | None = None,
    cov: Array | None = None,
    samples: Array | None = None,
    y_test: Array | None = None,
    bandwidth: Bandwidth = "scott",
) -> dict[str, Tensor]:
    """One scalar for each score whose arguments were given.

    | Key | From |
    |---|---|
    | `mahalanobis_distance` | `x_test`, `mean`, `cov`; the mean over rows |
    | `log_kernel_density` | `x_test`, `x_reference`, `bandwidth`; the mean over rows |
    | `entropy` | `samples`; the mean over rows |
    | `typicality_score` | `model_output` and `y_test`, or `x_test` where the model predicts it |
    """
    report = {}
    if mean is not None or cov is not None:
        distances = mahalanobis_distance(*_given(x_test=x_test, mean=mean, cov=cov))  # type: ignore[arg-type]
        report["mahalanobis_distance"] = distances.mean()
    if x_reference is not None:
        x, reference = _given(x_test=x_test, x_reference=x_reference)
        log_density = kernel_density_score(x, reference, bandwidth, log=True)
        report["log_kernel_density"] = log_density.mean()
    if samples is not None:
        report["entropy"] = entropy_score(samples).mean()
    if model_output is not None:
        if y_test is not None:
            report["typicality_score"] = typicality_score(model_output, y_test)
        elif x_test is not None and _predicts(model_output, as_tensor(x_test, "x_test")):
            report["typicality_score"] = typicality_score(model_output, x_test)
        else:
            warnings.warn(
                "`model_output` does not predict `x_test`, so `typicality_score` is left out. "
                "Pass its targets as `y_test`.",
                stacklevel=2,
            )
    if not report:
        raise ValueError(
            "Nothing to report. Pass `x_test` with `mean` and `cov` or with `x_reference`, "
            "`samples`, or `model_output` with `y_test`."
        )
    return report


def _given(**arguments: Array | None) -> list[Array]:
    if missing := [name for name, value in arguments.items() if value is None]:
        raise ValueError(f"{list(arguments)} go together, but {missing} was not given.")
    return [value for value in arguments.values() if value is not None]


def _predicts(prediction: Prediction, x: Tensor) -> bool:
    """Whether the prediction has the shape of `x`, or of one of its rows."""
    if isinstance(prediction, Distribution):
        shape = prediction.batch_shape + prediction.event_shape
    else:
        shape = as_tensor(prediction[0], "model_output").shape
    sizes = [size for size in shape if size != 1]
    return sizes in (list(x.squeeze().shape), list(x[0].squeeze().shape))
