"""The contract that every detector meets, for you to run on your own."""

import tempfile
from pathlib import Path

import torch
from torch import Tensor

from lightning_ood.detectors import Detector
from lightning_ood.detectors.catalogue import resolve
from lightning_ood.functional import auroc
from lightning_ood.suite import DetectorSuite

_CLASSES, _WIDTH = 4, 24


def check_detector(detector: Detector | str) -> None:
    """Raise `AssertionError`, naming the broken rule, unless the detector meets the contract.

    It must score OOD rows higher; give one finite float32 a row, whatever the batch; not depend on
    the batching, order or sharding of the reference; leave its input alone; survive saving and
    loading; and cope with zero rows, dead features and few rows.

    Examples:
        >>> check_detector("mahalanobis")
    """
    needs = resolve([detector])[0].needs
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(600) % _CLASSES
    # Like a ReLU network's: each class has its own active features, and the head reads those.
    patterns = torch.eye(_CLASSES).repeat_interleave(_WIDTH // _CLASSES, 1)
    head = 0.5 * patterns - 0.1, torch.full((_CLASSES,), 0.1)
    noise = torch.randn(800, _WIDTH, generator=generator)
    features = (0.5 + 3 * patterns[labels] + 0.4 * noise[:600]).relu()
    train, test = features[:500], torch.cat([features[500:], (0.3 + noise[600:]).relu()])

    def inputs(rows: Tensor) -> dict[str, Tensor]:
        if "members" not in needs:
            return {"features": rows}
        logits = torch.nn.functional.linear(rows, *head)
        return {
            "features": rows,
            "members": torch.stack([logits + rows[:, -4:], logits - rows[:, -4:]]),
        }

    def streamed(parts: list[Tensor]) -> DetectorSuite:
        suite = DetectorSuite([detector])
        for part in parts:
            suite.update(labels=labels[part], **inputs(train[part]))
        return suite

    def scores(suite: DetectorSuite, rows: Tensor = test) -> Tensor:
        return next(iter(suite.score(**inputs(rows)).values()))

    everything = torch.arange(len(train))
    before = test.clone()
    suite = streamed([everything]).fit(head=head)
    expected = scores(suite)
    _require(test.equal(before), "leave its input unchanged")
    _require(
        expected.shape == (len(test),) and bool(expected.isfinite().all()),
        "give one finite score a row",
    )
    _require(bool(auroc(expected, torch.arange(len(test)) >= 100) > 0.7), "score OOD rows higher")

    shuffled = torch.randperm(len(train), generator=generator)
    merged = streamed([everything[0::3]])
    merged.merge(streamed([everything[1::3], everything[2::3]]))
    with tempfile.TemporaryDirectory() as folder:
        suite.save(path := Path(folder, "suite.safetensors"))
        loaded = DetectorSuite.load(path, [detector])
    same = {
        "not depend on the reference's batches": scores(
            streamed(list(everything.split(7))).fit(head=head)
        ),
        "not depend on the reference's order": scores(streamed([shuffled]).fit(head=head)),
        "not depend on the reference's sharding": scores(merged.fit(head=head)),
        "score each row on its own": torch.cat(
            [scores(suite, part) for part in test.split([1, 299])]
        ),
        "survive saving and loading": scores(loaded),
    }
    for rule, found in same.items():
        _require(
            torch.allclose(found, expected, rtol=1e-3, atol=1e-4 * float(expected.std())), rule
        )

    train = train.index_fill(1, torch.tensor([0]), 0).index_fill(0, torch.tensor([0]), 0)
    few = streamed([everything[:10]]).fit(head=head)
    finite = bool(scores(few, torch.cat([test, train[:1]])).isfinite().all())
    _require(finite, "stay finite with a zero row, a dead feature, and fewer rows than features")


def _require(holds: bool, rule: str) -> None:
    if not holds:
        raise AssertionError(f"A detector must {rule}.")
