"""The detectors by name."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from copy import deepcopy

from lightning_ood.checks import require_choice
from lightning_ood.detectors.base import Detector
from lightning_ood.detectors.component import configured
from lightning_ood.detectors.gaussian import (
    GMM,
    Mahalanobis,
    MahalanobisPlusPlus,
    RelativeMahalanobis,
    RelativeMahalanobisPlusPlus,
    Typicality,
)
from lightning_ood.detectors.geometry import FDBD, NCI, SHE, FeatureNorm, GradNorm
from lightning_ood.detectors.gradients import NAC, ODIN, AdaSCALE
from lightning_ood.detectors.layers import Gram, MultiMahalanobis, RankFeat
from lightning_ood.detectors.logits import (
    GEN,
    MSP,
    Energy,
    Entropy,
    KLMatching,
    MaxLogit,
    MutualInformation,
    Perplexity,
)
from lightning_ood.detectors.neighbours import KDE, KNN, NNGuide
from lightning_ood.detectors.openmax import OpenMax
from lightning_ood.detectors.probing import ExtraScore, ProbingDetector
from lightning_ood.detectors.shaping import ASH, DICE, LTS, SCALE, VRA, ReAct
from lightning_ood.detectors.subspace import PNML, Residual, ViM
from lightning_ood.rows import PROBED

NOVELTY, SHIFT, COMBINED = "novelty", "shift", "combined"

_KINDS: tuple[type[Detector], ...] = (
    *(MSP, MaxLogit, Energy, Entropy, GEN, KLMatching, OpenMax, MutualInformation),
    *(Mahalanobis, RelativeMahalanobis, MahalanobisPlusPlus, RelativeMahalanobisPlusPlus),
    *(GMM, Typicality, KNN, KDE, NNGuide, ViM, Residual, PNML),
    *(FeatureNorm, FDBD, NCI, SHE, GradNorm, ReAct, VRA, DICE, ASH, SCALE, LTS),
)
CATALOGUE = {kind.default_name(): kind for kind in _KINDS}
"""The detectors that work on features and logits alone, by name."""
_PROBING: tuple[type[Detector], ...] = ODIN, AdaSCALE, NAC, Gram, MultiMahalanobis, RankFeat
PROBING = {kind.default_name(): kind for kind in _PROBING}
"""The detectors that need the model itself, by name."""
BUILT_IN = CATALOGUE | PROBING | {Perplexity.default_name(): Perplexity}
"""Every built-in detector by name, including `Perplexity`, which needs a language model."""

_REMEDIES = {
    "features": "pass features, or name the callback's `layer=`",
    "labels": "pass class labels with the reference data",
    "logits": "pass `head=` or `logits=`",
    "softmax": "pass `head=` or `logits=` of a multiclass or binary model",
    "head": "pass `head=`, the `nn.Linear` that turns these features into the logits",
    "variances": "pass the predicted `variances=`",
    "members": "pass an ensemble's `members=`, or the callback's `mc_dropout=`",
}

Detectors = Sequence[Detector | str]


def resolve(detectors: Detectors) -> list[Detector]:
    """Checked and named copies of the detectors, so that fitting never changes the user's own."""
    if isinstance(detectors := configured(detectors), str | Detector | Mapping):
        detectors = [detectors]
    resolved = []
    for given in map(configured, detectors):
        if isinstance(given, Mapping):
            raise ValueError(
                f"`detectors` must be a list of instances or names, but found the mapping {given}. "
                "With Hydra, list each under its `_target_`, and let `instantiate` recurse."
            )
        if not isinstance(given, Detector):
            require_choice(given, "detectors", BUILT_IN)
        detector = deepcopy(given) if isinstance(given, Detector) else BUILT_IN[given]()
        vars(detector).pop("locked", None)
        if detector.evidence is not None:
            require_choice(detector.evidence, "evidence", (NOVELTY, SHIFT))
        if isinstance(detector, ProbingDetector | ExtraScore):
            _give_own_view(detector)
        elif detector.view is not None and (
            "features" not in detector.needs or "head" in detector.needs
        ):
            raise ValueError(
                f"{detector.default_name()!r} reads the model's output or its head, so it takes no "
                "`view`."
            )
        resolved.append(detector)
    kinds = Counter(detector.name or detector.default_name() for detector in resolved)
    for detector in resolved:
        name = detector.name or detector.default_name()
        tells_apart = not detector.name and detector.view and kinds[name] > 1
        detector.name = f"{name}_{detector.view}" if tells_apart else name
    names = [NOVELTY, SHIFT, COMBINED, *(detector.name for detector in resolved)]
    if len(set(names)) < len(names) or not resolved:
        raise ValueError(
            f"`detectors` needs one or more, with distinct names other than {names[:3]}; found "
            f"{names[3:]}. Tell two of a kind apart with `name=`."
        )
    influences = [detector.influence for detector in resolved]
    if min(influences) < 0 or not max(influences) > 0:
        raise ValueError(f"`influence` must be 0 or more, and not all 0; found {influences}.")
    return resolved


def _give_own_view(detector: Detector) -> None:
    """Name the view that a probe or an extra score yields, and check the probe's `layers`."""
    detector.name = detector.name or detector.default_name()
    if not (detector.view or PROBED).startswith(PROBED):
        raise ValueError(f"{detector.name!r} makes its own view. Say what it reads with `layers=`.")
    detector.view, detector.evidence = PROBED + detector.name, detector.evidence or "novelty"
    if isinstance(detector, ProbingDetector) and (layers := detector.layers) is not None:
        if isinstance(layers, str) or not layers:
            raise ValueError(f"`layers` takes a list of one or more names, found {layers!r}.")
        detector.layers = list(layers)


def require_needs(detectors: Sequence[Detector], available: Collection[str]) -> None:
    for detector in detectors:
        if lacking := detector.lacks(available):
            remedies = (_REMEDIES[option] for option in lacking[0].split(" or "))
            raise ValueError(
                f"The detector {detector.name!r} needs {' and '.join(lacking)}: "
                f"{', or '.join(remedies)}."
            )
