"""This library's default on a scenario, with no hint but the task of a regressor."""

from typing import NamedTuple

from torch.utils.data import StackDataset

from lightning_ood import GuardedModel
from tests.benchmarks.quality.figures import Areas
from tests.benchmarks.quality.scenario import Scenario


class Default(NamedTuple):
    areas: Areas
    id_flagged: float
    broken_flagged: float
    """The share of `hardest_broken`."""
    hardest_broken: str


def measure_default(scenario: Scenario) -> Default:
    data = scenario.data
    train, val, test = (
        StackDataset(data.inputs[name], data.targets[name]) for name in ("train", "val", "test")
    )
    task = "regression" if data.is_regression else None
    guard = GuardedModel.fit(scenario.network, train, val, task=task)
    others = {name: inputs for name, inputs in data.inputs.items() if name not in data.targets}
    report = guard.evaluate(test, others)

    scores = {name: report.scores[name]["combined"] for name in others}
    areas = Areas.of(scores | {"test": report.scores["id"]["combined"]})
    flagged = {name: report.metrics[f"{name}/flagged"] for name in report.scores}
    hardest = min((name for name in others if name.startswith("broken")), key=flagged.get)
    return Default(areas, flagged["id"], flagged[hardest], hardest.removeprefix("broken_"))
