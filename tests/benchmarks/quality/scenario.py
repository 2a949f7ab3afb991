"""A trained network, and the inputs on which detectors are tried."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.utils.data import StackDataset

Inputs = Tensor | StackDataset
"""A network's one argument, or its keyword arguments."""


@dataclass
class Data:
    inputs: dict[str, Inputs]
    """`train`, `val` and `test`, and sets named `near_*`, `far_*`, `shift_*` and `broken_*`."""
    targets: dict[str, Tensor]
    """Of the first three."""

    @classmethod
    def split(cls, inputs, targets, rows: dict[str, Tensor]) -> "Data":
        return cls(
            {name: inputs[part] for name, part in rows.items()},
            {name: targets[part] for name, part in rows.items()},
        )

    @property
    def is_regression(self) -> bool:
        return self.targets["train"].is_floating_point()

    @property
    def is_tabular(self) -> bool:
        """Rows of numbers or windows of them, unlike images and tokens."""
        x = self.inputs["train"]
        return isinstance(x, Tensor) and x.is_floating_point() and x.ndim <= 3

    @property
    def outputs(self) -> int:
        targets = self.targets["train"]
        return targets.shape[1] if self.is_regression else int(targets.max()) + 1

    def add(self, kind: str, **sets) -> None:
        self.inputs |= {f"{kind}_{name}": inputs for name, inputs in sets.items()}

    def map(self, transform: Callable) -> "Data":
        return Data({name: transform(x) for name, x in self.inputs.items()}, self.targets)


@dataclass
class Scenario:
    network: nn.Module
    """Its `head` and `stages` are for the peers, which must be told their layers."""
    data: Data

    @torch.no_grad()
    def outputs(self, name: str) -> Tensor:
        return torch.cat([call(self.network, batch) for batch in self.batches(name)])

    def batches(self, name: str) -> list[Tensor | dict[str, Tensor]]:
        inputs = self.data.inputs[name]
        return [inputs[rows] for rows in torch.arange(len(inputs)).split(128)]

    def skill(self) -> float:
        """Test accuracy, or a regressor's R², in percent."""
        outputs, targets = self.outputs("test"), self.data.targets["test"]
        if self.data.is_regression:
            return 100 * float(1 - (outputs - targets).square().mean() / targets.var())
        return 100 * float((outputs.argmax(1) == targets).float().mean())


def call(network: nn.Module, batch: Tensor | dict[str, Tensor]) -> Tensor:
    return network(**batch) if isinstance(batch, dict) else network(batch)


def shuffled(rows):
    return rows[torch.randperm(len(rows))]


def deal(eligible: Tensor, held_out: int, most: int | None = None) -> dict[str, Tensor]:
    """Random eligible rows: `held_out` each for `val` and `test`, and up to `most` for `train`."""
    rows = shuffled(eligible.nonzero()[:, 0])
    val, test, train = rows.tensor_split([held_out, 2 * held_out])
    return {"train": train[:most], "val": val, "test": test}


def known_classes(inputs, labels: Tensor, known: Tensor, held_out: int, most: int) -> Data:
    """The `known` classes, renumbered, with the others as the near set."""
    inside = torch.isin(labels, known)
    renumbered = torch.searchsorted(known.sort().values, labels)
    data = Data.split(inputs, renumbered, deal(inside, held_out, most))
    data.add("near", classes=inputs[shuffled((~inside).nonzero()[:, 0])[:held_out]])
    return data
