"""Upgrading saved suites, one format version at a time. `tests/saved` has files of each."""

import json
import re
from collections.abc import Callable
from typing import Any

import torch

Tree = dict[str, Any]
"""A file's contents. Its tensors are None if only the header was read."""


def _from_1(tree: Tree) -> Tree:
    """Version 1 had no views and only the mean combiner, where unused detectors had weight 0."""

    def components(entries: list[Tree]) -> list[Tree]:
        return [{"kind": entry["kind"], "state": entry["attributes"]} for entry in entries]

    fit = tree["fit"]
    for state in (each["attributes"] for each in fit["detectors"]):
        if state.keys() >= {"centre", "whitening", "offsets", "log_peaks"}:  # `GMM`, or a subclass.
            state["class_whitening"] = state.pop("whitening")
    mean, names = fit["combination"], [each["attributes"]["name"] for each in fit["detectors"]]
    if mean["weights"] is not None:
        counted = mean["weights"][:, 0] > 0
        mean = {field: column[counted] for field, column in mean.items()}
        names = [name for name, counts in zip(names, counted, strict=True) if counts]
    if provenance := tree["provenance"] or None:
        # Version 1's module names included the level that activation checkpointing inserts.
        text = re.sub(
            r"\._checkpoint_wrapped_module\b|_checkpoint_wrapped_module\.",
            "",
            json.dumps(provenance),
        )
        provenance = json.loads(text)
        provenance["layout"] |= {"views": {}, "padding": None}
        provenance |= {"left_out": None, "data": []}
    return {
        "alpha": tree["alpha"],
        "confidence": None,
        "per_class": False,
        "task": tree["task"],
        "wanted": tree["wanted"] and components(tree["wanted"]),
        "rule": {"kind": "mean", "state": {}},
        "fit": {
            "detectors": components(fit["detectors"]),
            "head": fit["head"],
            "example": fit["example"],
            "views": {},
            "combiner": {"kind": "mean", "state": mean | {"names": names}},
            "calibration": tree["calibration"],
            "traits": {name: (1.0, torch.empty(3, 0), None) for name, _ in tree["calibration"]},
            "names": {},
            "seen": {},
            "fallback": None,
        },
        "profile": tree["profile"],
        "provenance": provenance,
    }


_STEPS: list[Callable[[Tree], Tree]] = [_from_1]

VERSION = len(_STEPS) + 1


def upgraded(tree: Tree, version: int) -> Tree:
    for step in _STEPS[version - 1 :]:
        tree = step(tree)
    return tree
