"""What detectors and combiners share: a name, and a state that can be moved and saved."""

import re
from dataclasses import dataclass, fields
from typing import Any, Self

import torch

from lightning_ood.statistics.base import moved


@dataclass(eq=False)
class Component:
    """A subclass is a dataclass whose fields are its options. `fit` sets its other attributes."""

    @classmethod
    def default_name(cls) -> str:
        words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", cls.__name__)
        return getattr(cls, "name", "") or words.lower()

    def state(self) -> dict[str, Any]:
        """What a file holds of it: tensors, numbers, text, or lists of these, by name."""
        return {option.name: getattr(self, option.name) for option in fields(self)} | vars(self)

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """An option that the state lacks keeps its default."""
        component = object.__new__(cls)
        vars(component).update(state)
        return component

    def to(self, device: torch.device | str) -> Self:
        """A copy on `device`."""
        return self.from_state(moved(self.state(), device))
