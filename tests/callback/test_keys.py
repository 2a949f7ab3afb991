"""Log keys are valid and distinct in every logger, whatever things are called."""

import pandas as pd
import pytest
from lightning.pytorch.loggers import CSVLogger
from torch import nn

from lightning_ood import OODCallback
from tests.support import FAR, TEST, TRAIN, VAL, Model, fit, loader, trainer

NAMES = ["far", "a+", "a", "a_plus", "猫", "犬", "..", "", "b//c/", "id/creds", "[/x]", "n" * 300]


def stored(mlflow, prefix):
    metrics = mlflow.experiment.get_run(mlflow.run_id).data.metrics
    return {key: value for key, value in metrics.items() if key.startswith(prefix)}


@pytest.mark.parametrize("names", [NAMES[:1], NAMES])
def test_mlflow_keeps_every_value_and_the_others_get_the_documented_keys(mlflow, names):
    data = {name: FAR / (1 + place) for place, name in enumerate(names)}
    ood, csv = OODCallback(["mahalanobis", "mahalanobis++"], ood_data=data), CSVLogger("csv")
    second = OODCallback(["mahalanobis++"], ood_data={"far": FAR})
    fitter, model = fit(ood, second, logger=[csv, mlflow])
    validated = [key for key in fitter.callback_metrics if key.startswith("ood_val/")]
    assert len(stored(mlflow, "ood_val/")) == len(validated)
    (logged,) = fitter.test(model, loader(*TEST))
    found = stored(mlflow, ("ood_test/", "ood2_test/"))
    assert sorted(found.values()) == pytest.approx(sorted(logged.values()))
    assert "ood_test/far/mahalanobis/auroc" in found
    keys = {f"ood_test/{name}/mahalanobis++/auroc" for name in names}
    assert keys <= logged.keys() & fitter.callback_metrics.keys()
    assert keys <= set(pd.read_csv(f"{csv.log_dir}/metrics.csv"))
    assert "log_metrics" not in vars(mlflow)


def test_a_key_that_is_also_a_folder(mlflow):
    class Regressor(Model):
        def forward(self, x):
            mean, log_var = self.net(x).unbind(1)
            return {"mean": mean, "log_var": log_var}

        def loss(self, batch):
            mean, log_var = self(batch[0]).values()
            return nn.functional.gaussian_nll_loss(mean, batch[1], log_var.exp())

    model = Regressor(nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2)))
    train, val = (loader(x, x.sum(1) / 9) for x, _ in (TRAIN, VAL))
    ood = OODCallback(["entropy", "knn"], task="regression", ood_data={"far": FAR})
    trainer(ood, logger=mlflow).fit(model, train, val)
    assert {"ood_val/far/entropy.value", "ood_val/far/entropy/auroc"} <= stored(mlflow, "").keys()


def test_the_results_table_takes_names_as_text(capsys):
    fitter, model = fit(OODCallback(["knn"], ood_data={"[/x]": FAR, "[b]": FAR}))
    assert "ood_test/[/x]/flagged" in fitter.test(model, loader(*TEST))[0]
    assert "ood_test/[b]/combined/auroc" in capsys.readouterr().out


def test_a_name_that_lightning_reserves_is_refused_at_once():
    with pytest.raises(ValueError, match="reserves"):
        OODCallback(ood_data={"dataloader_idx_1": FAR})
