"""Checking that a suite belongs to a model."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import nn

from lightning_ood.model.hints import Hints
from lightning_ood.model.hooks import ancestors, submodules
from lightning_ood.model.layout import Layout, View
from lightning_ood.model.weights import differences, fingerprint, linear_map, under
from lightning_ood.private import plain_name
from lightning_ood.rows import Head
from lightning_ood.suite.suite import DetectorSuite, fit_of
from lightning_ood.tasks.embedding import Embedding


def saved_layout(suite: DetectorSuite) -> Layout | None:
    """The layout saved with the suite, or None if the suite was fitted by hand on features."""
    return Layout.from_state(suite.provenance["layout"]) if suite.provenance else None


def require_same_weights(model: nn.Module, suite: DetectorSuite) -> None:
    """Refuse a model with other weights. A suite fitted by hand can check only the head."""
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
            "checkpoint that it was saved beside, or fit it again on these weights. To serve them "
            "merged, fused or quantised, give `GuardedModel` some `calibration_data=`."
        )


def layout_in(model: nn.Module, suite: DetectorSuite, hints: Hints) -> Layout:
    """The suite's layout for `model`: the fitted model, a part of it or a wrapper around it."""
    if (layout := saved_layout(suite)) is None or suite.provenance is None:
        require_same_weights(model, suite)
        return layout_by_hints(model, suite, hints)
    saved, own = suite.provenance["weights"], fingerprint(model)
    if not differences(saved, own):
        return layout
    # Only parts around the features are tried, which tells a network from its moving average.
    for inner in layout.route:
        if own and not differences(under(inner, saved), own):
            return renamed(layout, partial(_without_prefix, inner))
    for outer in submodules(model):
        if saved and not differences(saved, under(outer, own)):
            inside = renamed(layout, partial(_with_prefix, outer))
            return replace(inside, called="", call=None)
    require_same_weights(model, suite)
    return layout


def _with_prefix(prefix: str, name: str) -> str:
    return f"{prefix}.{name}".rstrip(".")


def _without_prefix(prefix: str, name: str) -> str | None:
    return name.removeprefix(prefix).removeprefix(".") if prefix in ancestors(name) else None


def renamed(layout: Layout, rename: Callable[[str], str | None]) -> Layout:
    """The layout with its modules renamed. `rename` returns None for a missing module."""

    def new(name: str) -> str:
        if (found := rename(name)) is None:
            raise ValueError(
                f"The suite reads {name or 'the outer module'!r}, which this model lacks. Guard "
                "the module that it was fitted on, or pass `calibration_data=` to do without."
            )
        return found

    def moved(view: View | None) -> View | None:
        return view and replace(view, module=new(view.module))

    call = None if rename(layout.called) is None else layout.call
    return replace(
        layout,
        call=call and replace(call, then=[new(name) for name in call.then]),
        last_layer=moved(layout.last_layer),
        heads=[(new(name), call) for name, call in layout.heads],
        calls={new(name): count for name, count in layout.calls.items()},
        layer=None if layout.layer is None else new(layout.layer),
        source=None if layout.source is None else rename(layout.source),
        entries=[found for found in map(rename, layout.entries) if found is not None],
        views={key: replace(v, module=new(v.module)) for key, v in layout.views.items()},
        layers={key: replace(v, module=new(v.module)) for key, v in layout.layers.items()},
        inputs=[replace(v, module=n) for v in layout.inputs if (n := rename(v.module)) is not None],
        padding=moved(layout.padding),
        called=rename(layout.called) or "",
    )


def _head_of(model: nn.Module, suite: DetectorSuite) -> list[str]:
    """The name of the layer that equals the suite's head, up to scale and half precision."""

    def direction(head: Head) -> torch.Tensor:
        both = torch.cat([head.weight, head.bias[:, None]], 1).cpu().float()
        return both / both.norm()

    head = fit_of(suite).head
    for name, module in submodules(model).items():
        if head and isinstance(module, nn.Linear) and module.in_features == head.weight.shape[1]:
            ours, theirs = (
                direction(head),
                direction(Head.of(linear_map(module), fit_of(suite).example.task.softmax)),
            )
            if ours.shape == theirs.shape and (ours - theirs).norm() < 2**-8:
                return [name]
    return []


def layout_by_hints(model: nn.Module, suite: DetectorSuite, hints: Hints) -> Layout:
    """A layout for a suite fitted by hand, from the hints or the layer that matches its head."""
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
