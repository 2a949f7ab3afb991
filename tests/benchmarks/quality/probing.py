"""The detectors that run the model, and OpenMax, beside pytorch-ood's ODIN, NAC and Gram.

    python -m tests.benchmarks.quality.probing DATA_FOLDER [SCENARIO ...] [--cache FOLDER]

Each cell is near / far / shift AUROC. Ours get no argument. The peers get the stages that the
scenario names, and NAC the 1,000 rows that its settings are for. A cell is empty where a detector
does not apply.
"""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from copy import deepcopy
from importlib.util import find_spec

import torch
from torch import Tensor
from torch.utils.data import DataLoader, StackDataset, Subset

from lightning_ood import GuardedModel
from lightning_ood.detectors import PROBING
from tests.benchmarks.quality.__main__ import arguments, scenario_of
from tests.benchmarks.quality.default import measure_default
from tests.benchmarks.quality.figures import Areas
from tests.benchmarks.quality.scenario import Scenario

NAMES = [*PROBING, "openmax"]
PEERS = ["their odin", "their nac", "their gram"]


def measure_ours(scenario: Scenario, sets: list[str]) -> dict[str, Areas]:
    data = scenario.data
    train, val = (StackDataset(data.inputs[name], data.targets[name]) for name in ("train", "val"))
    task, usable = "regression" if data.is_regression else None, []
    for name in NAMES:
        with suppress(ValueError), warnings.catch_warnings(action="ignore"):
            few = (Subset(each, range(32)) for each in (train, val))
            GuardedModel.fit(scenario.network, *few, [name], task=task)
            usable.append(name)
    guard = GuardedModel.fit(scenario.network, train, Subset(val, range(64)), usable, task=task)
    others = {name: data.inputs[name] for name in sets if name != "test"}
    scores = guard.evaluate(data.inputs["test"], others).scores
    scores["test"] = scores["id"]
    return {name: Areas.of({key: scores[key][name] for key in sets}) for name in usable}


def measure_peers(scenario: Scenario, sets: list[str]) -> Iterator[tuple[str, Areas]]:
    from pytorch_ood.detector import NACUE, ODIN, Gram

    data, network = scenario.data, deepcopy(scenario.network).requires_grad_()
    x, y, stages = data.inputs["train"], data.targets["train"], list(network.stages)
    if data.is_regression or not (isinstance(x, Tensor) and x.is_floating_point()):
        return  # They take one tensor, and their Gram sequences of one length.

    class HookedGram(Gram):
        """It wants layers that follow one another, which not every network's stages do."""

        @torch.no_grad()
        def _create_feature_list(self, batch):
            maps = []
            with ExitStack() as hooks:
                for stage in stages:
                    keep = stage.register_forward_hook(lambda *call: maps.append(call[2].clone()))
                    hooks.enter_context(keep)
                return network(batch), maps

    def first(rows):
        return DataLoader(StackDataset(x[:rows], y[:rows]), 128)

    torch.manual_seed(0)
    gram = HookedGram(network.head, stages, data.outputs, range(1, 6)).fit(first(None))
    peers = ODIN(network), NACUE(network, stages).fit(first(1000)), gram
    for name, peer in zip(PEERS, peers, strict=True):
        scores = {each: torch.cat([*map(peer.predict, scenario.batches(each))]) for each in sets}
        yield name, Areas.of(scores)


def _line(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def main() -> None:
    args, columns, results = arguments(__doc__), ["default", *NAMES, *PEERS], []
    _line("Scenario", *columns)
    print("|---" * (len(columns) + 1) + "|")
    for name in args.scenarios:
        scenario, _ = scenario_of(name, args.folder, args.cache)
        sets = [each for each in scenario.data.inputs if each.startswith(("test", *Areas._fields))]
        found = {"default": measure_default(scenario).areas} | measure_ours(scenario, sets)
        if find_spec("pytorch_ood"):
            found |= measure_peers(scenario, sets)
        _line(name, *(found.get(each, "") for each in columns))
        results.append(found)
    if full := [each for each in results if len(each) == len(columns)]:
        means = (Areas.averaged([each[column] for each in full]).mean for column in columns)
        _line(f"Mean of the {len(full)} full rows", *(f"{each:.1f}" for each in means))


if __name__ == "__main__":
    main()
