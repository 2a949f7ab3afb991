import pytest

from lightning_ood import DetectorSuite
from tests.support import HEAD, TRAIN, VAL


@pytest.fixture
def suite():
    return DetectorSuite().fit(*TRAIN, head=HEAD).calibrate(VAL[0])
