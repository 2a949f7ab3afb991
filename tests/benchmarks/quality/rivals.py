"""The detectors of pytorch-ood and scikit-learn on a scenario."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack

import torch
from pytorch_ood.detector import MultiMahalanobis
from sklearn.covariance import EmpiricalCovariance
from sklearn.ensemble import IsolationForest
from sklearn.neighbors import LocalOutlierFactor, NearestNeighbors
from sklearn.preprocessing import StandardScaler
from torch import Tensor, nn

from tests.benchmarks.peers import pairs
from tests.benchmarks.quality.figures import Areas
from tests.benchmarks.quality.scenario import Scenario, call

WITHOUT_LOGITS = ("mahalanobis", "gmm", "knn")

Scores = Iterator[tuple[str, dict]]
"""Each detector's name, and its scores by set."""


@torch.no_grad()
def measure_peers(scenario: Scenario) -> dict[str, Areas]:
    names = [name for name in scenario.data.inputs if name.startswith(("test", *Areas._fields))]
    found = [*_pytorch_ood(scenario, names)]
    if scenario.data.is_tabular:
        found += _scikit_learn(scenario, names)
    return {detector: Areas.of(scores) for detector, scores in found}


def _pytorch_ood(scenario: Scenario, names: list[str]) -> Scores:
    data, head = scenario.data, scenario.network.head
    train, sets = _layers(scenario, "train"), {name: _layers(scenario, name) for name in names}
    labels = data.targets["train"]
    if data.is_regression:
        labels = torch.zeros(len(labels), dtype=torch.long)

    for detector, (_, fit) in pairs(head.weight.detach(), head.bias.detach()).items():
        if data.is_regression and detector not in WITHOUT_LOGITS:
            continue
        try:
            score = fit(train[-1], labels)
        except (ValueError, RuntimeError) as error:  # Such as a singular covariance.
            warnings.warn(f"pytorch-ood's {detector} is left out: {error}", stacklevel=1)
            continue
        yield detector, {name: score(layers[-1]).detach() for name, layers in sets.items()}

    # It gets the layers' outputs, and reads only the number of its modules.
    multi = MultiMahalanobis([nn.Identity()] * len(train)).fit_structured(train, labels)
    yield "multi_mahalanobis", {name: multi.predict_structured(x) for name, x in sets.items()}


def _scikit_learn(scenario: Scenario, names: list[str]) -> Scores:
    """On the standardised input, without the network."""
    rows = {name: x.flatten(1).double().numpy() for name, x in scenario.data.inputs.items()}
    scaler = StandardScaler()
    train = scaler.fit_transform(rows["train"])
    neighbours = NearestNeighbors(n_neighbors=1).fit(train)
    local = LocalOutlierFactor(novelty=True).fit(train)
    forest = IsolationForest(random_state=0).fit(train)
    detectors = {
        "sklearn nearest_neighbour": lambda x: neighbours.kneighbors(x)[0][:, 0],
        "sklearn lof": lambda x: -local.score_samples(x),
        "sklearn isolation_forest": lambda x: -forest.score_samples(x),
        "sklearn mahalanobis": EmpiricalCovariance().fit(train).mahalanobis,
    }
    for detector, score in detectors.items():
        yield detector, {name: score(scaler.transform(rows[name])) for name in names}


def _layers(scenario: Scenario, name: str) -> list[Tensor]:
    """For each row, the mean output of every stage, and last what enters the head."""
    network, outputs, batches = scenario.network, {}, []
    with ExitStack() as hooks:
        for layer in [*network.stages, network.head]:
            hooks.enter_context(
                layer.register_forward_hook(lambda layer, *both: outputs.update({layer: both}))
            )
        for batch in scenario.batches(name):
            call(network, batch)
            stages = [_pooled(stage, outputs[stage][1], batch) for stage in network.stages]
            (features,), _ = outputs[network.head]
            batches.append([*stages, features])
    layers = [torch.cat(layer) for layer in zip(*batches, strict=True)]
    # With no neck, the last stage is what enters the head.
    return layers[:-1] if layers[-1].equal(layers[-2]) else layers


def _pooled(stage: nn.Module, output: Tensor | tuple, batch: Tensor | dict) -> Tensor:
    """The mean over positions, less any padding."""
    x = output[0] if isinstance(output, tuple) else output
    if x.ndim == 2:
        return x
    if x.ndim == 4 or any(isinstance(layer, nn.Conv1d) for layer in stage.modules()):
        return x.flatten(2).mean(2)
    inputs = batch["attention_mask"] if isinstance(batch, dict) else batch
    if inputs.is_floating_point():
        return x.mean(1)
    real = inputs[..., None] != 0
    return (x * real).sum(1) / real.sum(1)
