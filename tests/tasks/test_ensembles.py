import pytest
import torch
from torch import nn

from lightning_ood import functional as F
from tests.networks import Wrapper, assert_close, assert_features, body, network, run
from tests.support import TEST


@pytest.mark.parametrize(
    ("combine", "options"),
    [
        (lambda logits: logits, {}),
        (lambda logits: logits.softmax(2).mean(0), {"head": "members.*.1"}),
    ],
)
def test_deep_ensemble(combine, options):
    members = nn.ModuleList(nn.Sequential(body(), nn.Linear(12, 3)) for _ in range(4))
    model = Wrapper(
        lambda m, x: combine(torch.stack([each(x) for each in m.members])), members=members
    )
    ood, _ = run(model, **options)
    expected = F.ensemble_uncertainty(logits=torch.stack([each(TEST[0]) for each in members]))
    assert_close(ood.scores["id"]["mutual_information"], expected.epistemic)
    assert_features(ood, lambda x: torch.cat([each[0](x) for each in members], 1))


def test_ensemble_of_regressors():
    members = nn.ModuleList(nn.Sequential(body(), nn.Linear(12, 1)) for _ in range(3))
    model = Wrapper(
        lambda m, x: torch.stack([each(x)[:, 0] for each in m.members]), members=members
    )
    ood, _ = run(model, lambda x, y: (x[:, 0],))
    assert_close(ood.scores["id"]["mutual_information"], model(TEST[0]).var(0, correction=0))


def test_an_averaged_ensemble_is_judged_on_the_output_that_it_returns():
    members = nn.ModuleList(nn.Sequential(body(), nn.Linear(12, 1)) for _ in range(3))
    model = Wrapper(lambda m, x: 9 * sum(each(x) for each in m.members), members=members)
    ood, logged = run(model, lambda x, y: (x[:, :1],), head="members.*.1")
    expected = F.aurc(ood.scores["id"]["combined"], (model(TEST[0]) - TEST[0][:, :1]).square())
    assert logged["id/combined/aurc"] == pytest.approx(expected.item(), rel=1e-4)
    assert "mutual_information" in ood.scores["id"]


def test_mc_dropout():
    model = network(lambda m, x: m.fc(m.dropout(m.body(x))), dropout=nn.Dropout())
    ood, _ = run(model, mc_dropout=200)
    assert_features(ood, model.body)
    draws = torch.stack([model.train()(TEST[0]) for _ in range(2000)])
    ratio = ood.scores["id"]["mutual_information"] / F.ensemble_uncertainty(logits=draws).epistemic
    assert ratio.mean() == pytest.approx(1, abs=0.05)
    assert len(ood.scores["id"]["mutual_information"].unique()) == 77
