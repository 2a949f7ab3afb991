"""Every Metric class, with data and the function that it must equal."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

import lightning_ood as ood
from lightning_ood import functional as F
from tests.support import TRAIN, blobs

ROWS = 60
_generator = torch.Generator().manual_seed(0)
SCORES = (20 + 5 * torch.randn(ROWS, generator=_generator)).round()
IS_OOD, LOSS = torch.arange(ROWS) % 2, torch.rand(ROWS, generator=_generator)
X, Y = blobs(ROWS, 5)
MEAN, COV = TRAIN[0].mean(0), TRAIN[0].T.cov()
PROFILE = ood.CredibilityProfile.fit(*TRAIN)


class Case(NamedTuple):
    make: Callable
    arguments: Callable
    """From an index of rows to the arguments of `update`."""
    function: Callable


def _ranked(rows):
    return SCORES[rows], IS_OOD[rows]


def _with_loss(rows):
    return SCORES[rows], LOSS[rows]


CASES = {
    "auroc": Case(ood.OODAUROC, _ranked, F.auroc),
    "bounded": Case(partial(ood.OODAUROC, bounded=True), _ranked, F.auroc),
    "precision": Case(ood.OODAveragePrecision, _ranked, F.average_precision),
    "fpr": Case(
        partial(ood.FPRAtTPR, 0.8, "id"), _ranked, partial(F.fpr_at_tpr, tpr=0.8, positive="id")
    ),
    "aurc": Case(ood.AURC, _with_loss, F.aurc),
    "augrc": Case(ood.AUGRC, _with_loss, F.augrc),
    "curve": Case(ood.RiskCoverageCurve, _with_loss, F.risk_coverage_curve),
    "policy": Case(
        partial(ood.RejectionPolicy, coverage=0.7),
        _with_loss,
        partial(F.rejection_policy, coverage=0.7),
    ),
    "mahalanobis": Case(
        ood.MahalanobisDistance,
        lambda rows: (X[rows], MEAN, COV),
        lambda *given: F.mahalanobis_distance(*given).mean(),
    ),
    "typicality": Case(
        ood.TypicalityScore, lambda rows: ((MEAN, COV.diag()), X[rows]), F.typicality_score
    ),
    "entropy": Case(
        ood.EntropyScore, lambda rows: (X[rows].T,), lambda samples: F.entropy_score(samples).mean()
    ),
    "density": Case(
        ood.KernelDensityScore,
        lambda rows: (X[rows], TRAIN[0]),
        lambda *given: F.kernel_density_score(*given, log=True).mean(),
    ),
    "credibility": Case(
        partial(ood.Credibility, profile=PROFILE),
        lambda rows: (X[rows], Y[rows]),
        lambda *given: PROFILE.evaluate(*given).score.overall,
    ),
}


def assert_result(found, case, rows=slice(None)):
    expected = case.function(*case.arguments(rows))
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6, check_dtype=False)
