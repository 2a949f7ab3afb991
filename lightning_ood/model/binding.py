"""Checking that a suite belongs to a model."""

import torch
from torch import nn

from lightning_ood.model.hints import Hints
from lightning_ood.model.hooks import submodules
from lightning_ood.model.layout import Layout
from lightning_ood.model.weights import differences, fingerprint
from lightning_ood.private import plain_name
from lightning_ood.rows import Head
from lightning_ood.suite.suite import DetectorSuite, fit_of
from lightning_ood.tasks.embedding import Embedding


def saved_layout(suite: DetectorSuite) -> Layout | None:
    """None for a suite that was fitted by hand."""
    return Layout.from_state(suite.provenance["layout"]) if suite.provenance else None


def require_same_weights(model: nn.Module, suite: DetectorSuite) -> None:
    """By the fingerprint or, for a suite fitted by hand, by all that it knows: the head."""
    if suite.provenance:
        changed = differences(suite.provenance["weights"], fingerprint(model))
        found = f"{changed[:3]} differ" if changed else None
    else:
        found = (
            "no layer is its head" if fit_of(suite).head and not _head_of(model, suite) else None
        )
    if found:
        raise ValueError(
            f"The suite was fitted on other weights than this model's: {found}. Load the "
            "checkpoint that it was saved beside, or fit it again on these weights."
        )


def _head_of(model: nn.Module, suite: DetectorSuite) -> list[str]:
    """The layer with the suite's head, to half precision and but for a factor on the logits."""

    def direction(head: Head) -> torch.Tensor:
        both = torch.cat([head.weight, head.bias[:, None]], 1).cpu().float()
        return both / both.norm()

    head = fit_of(suite).head
    for name, module in submodules(model).items():
        if head and isinstance(module, nn.Linear) and module.in_features == head.weight.shape[1]:
            ours, theirs = (
                direction(head),
                direction(Head.of(module, fit_of(suite).example.task.softmax)),
            )
            if ours.shape == theirs.shape and (ours - theirs).norm() < 2**-8:
                return [name]
    return []


def layout_without_data(model: nn.Module, suite: DetectorSuite, hints: Hints) -> Layout:
    """The saved layout, or one from the hints or the layer that has the suite's head."""
    if layout := saved_layout(suite):
        return layout
    fit = fit_of(suite)
    if fit.example.views:
        raise ValueError(
            "The suite's views were pooled by hand, in a way that it cannot know. Use "
            "`GuardedModel.fit`, which reads them from the model."
        )
    heads = hints.check(model) or _head_of(model, suite)
    if not heads and hints.layer is None and "features" in fit.example:
        raise ValueError(
            "The suite was fitted by hand and without a head, so its features could be anywhere. "
            "Name the layer that they enter with `head=`, or that they leave with `layer=`."
        )
    logits_are_output = "logits" in fit.example and not fit.head
    return Layout(
        suite.task if logits_are_output else Embedding.name,
        heads=[(name, 0) for name in heads],
        calls=dict.fromkeys(heads, 1),
        layer=None if hints.layer is None else plain_name(hints.layer),
        pool=hints.pool_name,
        output=("", "identity") if logits_are_output else None,
    )
