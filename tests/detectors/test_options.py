"""How a detector gets its options, and when they can change."""

import pytest
import torch
from hydra.utils import instantiate

from lightning_ood import DetectorSuite
from lightning_ood.detectors import CATALOGUE, KNN, MSP
from tests.support import HEAD, TEST, TRAIN, VAL


@pytest.mark.parametrize(("option", "value"), [("influence", 0), ("k", 5), ("normalize", False)])
def test_a_fitted_detectors_options_cannot_change(option, value):
    suite = DetectorSuite(["knn", MSP(fit_temperature=True)]).fit(*TRAIN, head=HEAD)
    suite.save("suite")
    for each in (suite, suite.to("cpu"), DetectorSuite.load("suite")):
        with pytest.raises(AttributeError, match=f"`{option}` cannot change"):
            setattr(each.detectors["knn"], option, value)
    with pytest.raises(TypeError):
        suite.detectors["knn"] = KNN()
    suite.calibrate(*VAL)
    DetectorSuite(list(suite.detectors.values())).fit(*TRAIN, head=HEAD).calibrate(*VAL)


def from_hydra(detectors, target="DetectorSuite", **options):
    return instantiate({"_target_": f"lightning_ood.{target}", "detectors": detectors, **options})


@pytest.mark.parametrize("convert", ["none", "partial", "object", "all"])
def test_hydra_builds_every_detector(convert):
    kinds = [kind for kind in CATALOGUE.values() if "members" not in kind.needs and kind is not KNN]
    listed = [{"_target_": f"lightning_ood.detectors.{kind.__name__}"} for kind in kinds]
    listed.append({"_target_": "lightning_ood.detectors.KNN", "k": 3, "influence": 2})
    built, expected = (
        suite.fit(*TRAIN, head=HEAD).score(TEST[0])
        for suite in (
            from_hydra(listed, _convert_=convert),
            DetectorSuite([*(kind() for kind in kinds), KNN(3, influence=2)]),
        )
    )
    torch.testing.assert_close(built, expected, rtol=0, atol=0)
    from_hydra([*listed, "mutual_information"], "OODCallback", _convert_=convert)


class Scaled(KNN):
    def __init__(self, factor=1, **options):
        super().__init__(**options)
        self.factor = factor


def test_what_hydra_has_lost_is_refused():
    with pytest.raises(Exception, match="_convert_: all"):
        from_hydra([{"_target_": f"{__name__}.Scaled", "factor": 2}])
    with pytest.raises(Exception, match="must be a list"):
        from_hydra({"knn": {"_target_": "lightning_ood.detectors.KNN", "k": 3}})


def test_she_refuses_a_reference_with_no_rightly_classified_row():
    with pytest.raises(ValueError, match="no class means"):
        DetectorSuite(["she"]).fit(TRAIN[0], TRAIN[1] + 10, head=HEAD)
