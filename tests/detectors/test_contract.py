import pytest

from lightning_ood import DetectorSuite
from lightning_ood.detectors import CATALOGUE, PROBING
from lightning_ood.testing import check_detector
from tests.detectors.samples import NearestMean, Y, Z


@pytest.mark.parametrize("name", CATALOGUE | PROBING)
def test_meets_the_contract(name):
    check_detector(name)


def test_contract_passes_a_good_detector_and_fails_a_bad_one():
    check_detector(NearestMean())
    with pytest.raises(AssertionError, match="OOD rows higher"):
        check_detector(NearestMean(sign=-1))


@pytest.mark.parametrize(
    ("name", "given", "need"),
    [
        ("fdbd", {"labels": Y}, "head"),
        ("energy", {}, "logits"),
        ("relative_mahalanobis", {}, "labels"),
        ("mutual_information", {}, "members"),
    ],
)
def test_says_by_name_what_it_lacks(name, given, need):
    with pytest.raises(ValueError, match=f"'{name}' needs {need}"):
        DetectorSuite(["knn", name]).fit(Z, **given)
