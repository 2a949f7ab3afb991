"""What detectors and combiners share: a name, and a state that can be moved and saved."""

import re
import sys
from dataclasses import dataclass, fields
from typing import Any, Self

import torch

from lightning_ood.statistics.base import moved, takes_only_fields


@dataclass(eq=False)
class Component:
    """A subclass is a dataclass whose fields are its options. `fit` sets its other attributes."""

    locked = False  # Once true, options cannot change, as a fit and its calibration use them.

    def __setattr__(self, name: str, value: Any) -> None:
        if self.locked and name in self.__dataclass_fields__:
            raise AttributeError(
                f"`{name}` cannot change on a fitted detector, as the combined score and the "
                "p-values rest on it. Give it to a new suite's detector, and fit again."
            )
        super().__setattr__(name, value)

    @classmethod
    def default_name(cls) -> str:
        words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", cls.__name__)
        return getattr(cls, "name", "") or words.lower()

    def build(self) -> None:
        """Create each `nn.Module` attribute from the other attributes, as files hold only weights.

        Call this in `fit`. Loading calls it too, and then fills in the weights.
        """

    def state(self) -> dict[str, Any]:
        """The options and fitted attributes: tensors, numbers, text, lists, dicts or modules."""
        state = {option.name: getattr(self, option.name) for option in fields(self)} | vars(self)
        return {name: value for name, value in state.items() if name != "locked"}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """Rebuild from `state()`, without `__init__`. A missing option keeps its default."""
        component = object.__new__(cls)
        vars(component).update(state)
        return component

    def to(self, device: torch.device | str) -> Self:
        """A copy on `device`."""
        return self.from_state(moved(self.state(), device))


def configured(given: Any) -> Any:
    """Rebuild a component that Hydra has turned into a config. Anything else is returned as is."""
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf is None or not isinstance(given, omegaconf.DictConfig):
        return given
    if not issubclass(kind := omegaconf.OmegaConf.get_type(given), Component):
        return given
    if not takes_only_fields(kind):
        raise ValueError(
            f"Hydra has kept only the dataclass fields of {kind.__name__}, and dropped its other "
            "options. Add `_convert_: all` to the config that holds it."
        )
    return omegaconf.OmegaConf.to_object(given)
