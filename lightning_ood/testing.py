"""A check of the contract that every detector meets, to run on detectors of your own."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lightning_ood.detectors import Detector, ProbingDetector
from lightning_ood.detectors.catalogue import resolve
from lightning_ood.engine.core import Engine
from lightning_ood.engine.options import Options
from lightning_ood.engine.runtime import Runtime
from lightning_ood.functional import auroc
from lightning_ood.suite import DetectorSuite

_CLASSES, _WIDTH = 4, 24


def check_detector(detector: Detector | str) -> None:
    """Raise `AssertionError`, naming the broken rule, unless the detector meets the contract.

    It must score OOD rows higher; give one finite float32 a row, whatever the batch; not depend on
    the batching, order or sharding of the reference; leave its input alone; survive saving and
    loading; and cope with zero rows, dead features and few rows. A probe runs on a small
    convolutional network, under inference mode and with its default layers.

    Examples:
        >>> check_detector("mahalanobis")
    """
    (detector,) = resolve([detector])
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(600) % _CLASSES
    # Features like a ReLU network's: each class activates its own, and the head reads those.
    patterns = torch.eye(_CLASSES).repeat_interleave(_WIDTH // _CLASSES, 1)
    head = 0.5 * patterns - 0.1, torch.full((_CLASSES,), 0.1)
    noise = torch.randn(800, _WIDTH, generator=generator)
    features = (0.5 + 3 * patterns[labels] + 0.4 * noise[:600]).relu()
    train, test = features[:500], torch.cat([features[500:], (0.3 + noise[600:]).relu()])
    if isinstance(detector, ProbingDetector):
        detector.layers = None  # Any given layers name submodules of another model.
        train, test = _as_images(train, generator), _as_images(test, generator)
        inputs = _through_network(detector, head, train, labels[:500])
    else:
        inputs = partial(_as_given, detector, head)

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


def _as_given(detector: Detector, head: tuple[Tensor, Tensor], rows: Tensor) -> dict[str, Any]:
    given: dict[str, Any] = {"features": rows}
    if detector.view is not None:
        given["views"] = {detector.view: rows}
    if "members" in detector.needs:
        logits = torch.nn.functional.linear(rows, *head)
        given["members"] = torch.stack([logits + rows[:, -4:], logits - rows[:, -4:]])
    return given


def _as_images(rows: Tensor, generator: torch.Generator) -> Tensor:
    """2x2 images with the rows as channels, except for one bright pixel that favours no class."""
    images = rows[..., None, None] + 0.1 * torch.randn(*rows.shape, 2, 2, generator=generator)
    images[..., 0, 0] += 16 * (torch.arange(_WIDTH) % (_WIDTH // _CLASSES) == 0) - rows
    return images


def _through_network(
    detector: Detector, head: tuple[Tensor, Tensor], images: Tensor, labels: Tensor
) -> Callable[[Tensor], dict[str, Any]]:
    """A function from images to a suite's arguments, through a near-identity convolutional net."""
    with torch.random.fork_rng([]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        layers = [nn.Conv2d(_WIDTH, _WIDTH, 1) for _ in range(2)]
        for layer in layers:
            layer.weight.mul_(0.1).add_(torch.eye(_WIDTH)[..., None, None])
        last = nn.Linear(_WIDTH, _CLASSES)
        last.load_state_dict(dict(zip(("weight", "bias"), head, strict=True)))
    stages = [nn.Sequential(layer, nn.ReLU(inplace=True)) for layer in layers]
    network = nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), last).eval()
    engine = Engine(Runtime(network), Options.of([detector]))
    with engine.runtime.undisturbed():
        reader = engine.probe([images, labels])

    def inputs(batch: Tensor) -> dict[str, Any]:
        with torch.inference_mode():
            rows = engine.read(reader, batch)
        is_clean = all(each.grad is None for each in network.parameters())
        _require(is_clean, "leave the model's gradients alone")
        return {"features": rows.features, "views": rows.views}

    return inputs


def _require(holds: bool, rule: str) -> None:
    if not holds:
        raise AssertionError(f"A detector must {rule}.")
