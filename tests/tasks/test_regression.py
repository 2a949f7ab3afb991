import numpy as np
import pytest
import torch
from scipy import stats

from lightning_ood import GuardedModel, OODCallback
from lightning_ood import functional as F
from tests.networks import assert_close, network, plain, run
from tests.support import TEST, TRAIN, VAL, loader, trainer


def test_point_regression_with_rescaled_outputs():
    model = network(lambda m, x: 400 + 20 * plain(m, x)[:, 0], 1)
    ood, logged = run(model, lambda x, y: (400 + x[:, :1],))
    errors = (model(TEST[0]) - 400 - TEST[0][:, 0]).square()
    assert logged["id/combined/aurc"] == pytest.approx(
        F.aurc(ood.scores["id"]["combined"], errors).item(), rel=1e-4
    )
    assert logged["far/combined/auroc"] > 0.9
    assert len(ood.profile.classes) == 1


@pytest.mark.parametrize(
    "output",
    [
        lambda mean, log_var: (mean, log_var.exp()),
        lambda mean, log_var: {"mean": mean, "log_var": log_var},
        lambda mean, log_var: torch.distributions.Normal(mean, (log_var / 2).exp()),
    ],
)
def test_regression_with_a_variance(output):
    model = network(lambda m, x: output(*plain(m, x).unbind(1)), 2)
    _, logged = run(model, lambda x, y: (x[:, 0],))
    mean, log_var = plain(model, TEST[0]).detach().numpy().T
    normal = stats.norm(mean, np.exp(log_var / 2))
    assert logged["id/entropy"] == pytest.approx(normal.entropy().mean(), rel=1e-4)
    typicality = abs((-normal.logpdf(TEST[0][:, 0]) - normal.entropy()).mean())
    assert logged["id/typicality"] == pytest.approx(typicality, rel=1e-4)
    assert {"far/entropy", "far/entropy/auroc"} <= logged.keys()


def test_an_output_that_forward_reshapes_is_served_only_with_that_step():
    def adapt(output):
        return output[:, 0], output[:, 1].exp()

    model, data = network(plain, 2), loader(TRAIN[0], TRAIN[0][:, 0])
    ood = OODCallback(
        ["entropy"],
        reference_data=data,
        calibration_data=loader(VAL[0], VAL[0][:, 0]),
        forward=lambda m, batch: adapt(m(batch[0])),
    )
    trainer(ood).test(model, loader(TEST[0], TEST[0][:, 0]))
    with pytest.raises(ValueError, match="adapt="):
        GuardedModel(model, ood.suite)
    assert_close(GuardedModel(model, ood.suite, adapt=adapt)(TEST[0]).p_value, ood.p_values["id"])


def test_a_log_variance_is_not_taken_for_a_variance():
    model = network(lambda m, x: plain(m, x).unbind(1), 2)
    model.fc.bias.data += 100
    with pytest.raises(ValueError, match="not a variance"):
        run(model, lambda x, y: (x[:, 0],), task="regression")
    with pytest.warns(UserWarning, match="does not know"):
        assert "id/entropy" not in run(model, lambda x, y: (x[:, 0],))[1]
