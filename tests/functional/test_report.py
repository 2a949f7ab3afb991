import pytest
import torch

from lightning_ood import functional as F


def test_report_gives_what_its_parts_give():
    x, reference, samples = torch.randn(9, 3), torch.randn(50, 3), torch.randn(30, 9, 1)
    mean, cov, prediction = (
        reference.mean(0),
        reference.T.cov(),
        (torch.zeros(9, 3), torch.ones(9, 3)),
    )
    report = F.ood_metrics_report(
        model_output=prediction,
        x_test=x,
        x_reference=reference,
        mean=mean,
        cov=cov,
        samples=samples,
    )
    assert report == {
        "mahalanobis_distance": F.mahalanobis_distance(x, mean, cov).mean(),
        "log_kernel_density": F.kernel_density_score(x, reference, log=True).mean(),
        "entropy": F.entropy_score(samples).mean(),
        "typicality_score": F.typicality_score(prediction, x),
    }


def test_report_never_takes_inputs_for_targets():
    x, y, prediction = torch.randn(9, 3), torch.randn(9), (torch.zeros(9, 1), torch.ones(9, 1))
    with pytest.warns(UserWarning, match="y_test"):
        assert list(F.ood_metrics_report(prediction, x, x)) == ["log_kernel_density"]
    assert F.ood_metrics_report(prediction, x, y_test=y) == {
        "typicality_score": F.typicality_score(prediction, y)
    }
    with pytest.raises(ValueError, match="cov"):
        F.ood_metrics_report(x_test=x, mean=x[0])
