"""Finding a model's task, head and features from one batch. It checks, and never guesses."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lightning_ood.model.batches import FORWARD_HINT, first_tensor
from lightning_ood.model.hints import Hints
from lightning_ood.model.hooks import plain_name
from lightning_ood.model.layout import Layout
from lightning_ood.model.reader import Reader
from lightning_ood.model.tasks import infer_task
from lightning_ood.model.trace import LinearCall, Trace
from lightning_ood.rows import TASKS, Task

_PREDICTION_KEYS = ("logits", "out", "mean", "mu", "loc", "embeddings", "last_hidden_state")
_VARIANCE_KEYS = {
    **dict.fromkeys(("variance", "var"), "variance"),
    **dict.fromkeys(("std", "sigma", "stddev", "scale"), "std"),
    **dict.fromkeys(("log_variance", "log_var", "logvar"), "log_variance"),
}


def discover(
    model: nn.Module, forward: Callable[[], Any], batch: Any, targets: Tensor | None, hints: Hints
) -> Layout:
    named = hints.check(model)
    trace = Trace(model, forward, batch, named)
    if not trace.outputs:
        raise ValueError(f"The model returned no tensor with rows. {FORWARD_HINT}")
    path, calls, link, stacked = _prediction(trace, named)
    prediction = trace.outputs[path][0] if stacked else trace.outputs[path]
    classifies = named or trace.form_of(prediction, "multiclass") != "identity"
    task = hints.task or _task(
        prediction, targets, link or ("identity" if classifies else None), batch, hints
    )
    layer = None if hints.layer is None else plain_name(hints.layer)
    layout = Layout(
        task,
        layer=layer,
        pool=hints.pool_name,
        masked=False,
        stacked=stacked,
        source=trace.source(),
    )
    if task == "segmentation":
        calls, layout.layer = [], None
        layout.output = path, trace.form_of(prediction, task)
    elif task == "embedding":
        calls = calls if named else []
        layout.output = None if calls or layer is not None else (path, "identity")
    elif task == "regression":
        makers = [call for call in trace.linear if call.holds(prediction, rescaled=True)]
        calls = calls or makers[-1:]
        layout.output, layout.variance = (path, "identity"), _variance(trace, path)
    elif not calls or (link is None and _is_adjusted(prediction, calls)):
        layout.output = path, trace.form_of(prediction, task)
    if not calls and layer is None and task not in ("segmentation", "embedding"):
        raise ValueError(
            f"The model's output is not the result of one nn.Linear. {trace.candidates()}. Name "
            "the final one with `head=` (one for each member of an ensemble, as 'members.*.fc'), "
            "or the features with `layer=`; for an encoder set `task='embedding'`."
        )
    layout.heads = [(call.name, call.call) for call in calls]
    layout.calls = {call.name: trace.calls[call.name] for call in calls}
    _locate_features(layout, trace, prediction, calls)
    layout.entries = [name for name in layout.route if name in trace.entries]
    return _confirmed(layout, model, forward, batch, hints)


def _prediction(trace: Trace, named: list[str]) -> tuple[str, list[LinearCall], str | None, bool]:
    """The prediction's path, the calls that made it, their link, and whether they are stacked."""
    usual = [path for key in _PREDICTION_KEYS for path in trace.outputs if _key(path) == key]
    paths = usual[:1] or list(trace.outputs)
    if members := trace.members_of(trace.outputs[paths[0]]):
        return paths[0], [call for call, _ in members], members[0][1], True
    makers = {path: maker for path in paths if (maker := trace.maker_of(trace.outputs[path]))}
    if named:
        calls = [next((c for c in reversed(trace.linear) if c.name == n), None) for n in named]
        if None in calls:
            raise ValueError(f"`head` names {named}, not all of which ran. {trace.candidates()}.")
        found = [call for call in calls if call]
        for path in paths:
            if link := found[0].link_to(trace.outputs[path]):
                return path, found, link, False
        alike = [p for p in paths if trace.outputs[p].shape[-1] == found[0].result.shape[-1]]
        return (alike or paths)[0], found, None, False
    # A returned embedding that feeds the head is not a second head.
    inputs = [call.features for call, _ in makers.values()]
    makers = {p: m for p, m in makers.items() if not any(m[0].result.equal(x) for x in inputs)}
    if len(makers) > 1:
        raise ValueError(
            f"The model returns the results of {[call.name for call, _ in makers.values()]}. Name "
            "the one that predicts with `head=`, or list an ensemble's members there. Return a "
            "regressor's log-variance under the key 'log_var', or as a variance."
        )
    for path, (call, link) in makers.items():
        return path, [call], link, False
    return paths[0], [], None, False


def _is_adjusted(prediction: Tensor, calls: list[LinearCall]) -> bool:
    """Whether the output is the one head's logits after some change, and so the real logits."""
    same_width = prediction.shape[1:].numel() == calls[0].result.shape[-1]
    return len(calls) == 1 and prediction.is_floating_point() and same_width


def _key(path: str) -> str:
    return path.rpartition(".")[2]


def _task(
    prediction: Tensor, targets: Tensor | None, link: str | None, batch: Any, hints: Hints
) -> Task:
    inputs = first_tensor(batch)
    reconstructs = inputs is not None and inputs.shape == prediction.shape and targets is None
    if reconstructs and hints.layer is not None:
        return "embedding"
    if reconstructs or (task := infer_task(prediction, targets, link)) is None:
        found = (
            "no targets"
            if targets is None
            else f"{targets.dtype} targets of shape {list(targets.shape)}"
        )
        raise ValueError(
            f"The task cannot be told from outputs of shape {list(prediction.shape)} and {found}. "
            f"Set `task=` to one of {', '.join(TASKS)}; or, if those are not the targets, pass "
            "`get_labels=lambda batch: ...`."
        )
    return task


def _variance(trace: Trace, mean_path: str) -> tuple[str, str] | None:
    shape = trace.outputs[mean_path].squeeze().shape
    alike = [p for p, t in trace.outputs.items() if p != mean_path and t.squeeze().shape == shape]
    for path in alike:
        if _key(path) in _VARIANCE_KEYS:
            return path, _VARIANCE_KEYS[_key(path)]
    if (mean_path, alike) != ("0", ["1"]):
        return None
    second = trace.outputs["1"]
    if (second <= 0).any() or any(call.holds(second) for call in trace.linear):
        raise ValueError(
            "The second output can be negative, so it is not a variance. Return (mean, variance), "
            f"or a dict with the keys 'mean' and 'log_var' or 'std'. {FORWARD_HINT}"
        )
    return "1", "variance"


def _locate_features(
    layout: Layout, trace: Trace, prediction: Tensor, calls: list[LinearCall]
) -> None:
    shape: torch.Size | None = calls[0].features.shape if calls else prediction.shape
    if layout.layer is not None:
        shape = trace.shape_of(layout.layer)
        if shape is None or trace.calls[layout.layer] != 1:
            raise ValueError(
                f"`layer` must return a tensor once in a forward pass, but {layout.layer!r} ran "
                f"{trace.calls[layout.layer]} times. Name a module around it."
            )
    assert shape is not None
    if len(shape) > 2 and layout.task != "segmentation":
        if layout.layer is not None or not calls:
            layout.channel_axis = trace.channel_axis(layout.layer, shape)
        layout.masked = len(shape) == 3 and layout.pool != "custom"  # Until none turns up.


def _confirmed(
    layout: Layout, model: nn.Module, forward: Callable[[], Any], batch: Any, hints: Hints
) -> Layout:
    """Read the batch as the layout says, to settle the mask and the logits' scale."""
    reader = Reader(model, layout, hints.pool)
    rows = reader.read(forward, batch)[1]
    if rows is None and layout.masked:
        layout.masked = False
        rows = reader.read(forward, batch)[1]
    if rows is None or len({len(column) for column in rows.columns.values()}) > 1:
        shapes = rows and {name: list(column.shape) for name, column in rows.columns.items()}
        raise ValueError(
            f"The features and outputs must have one row for each input, found {shapes}. Choose "
            "another `layer=`, or pass a function as `pool=`."
        )
    predicted = rows.columns.get("means", rows.columns.get("logits"))
    layout.outputs = 0 if predicted is None else predicted.shape[1]
    if (head := reader.head()) and "logits" in rows:
        layout.scale = head.factor_to(rows.features, rows.logits)
    if layout.scale is not None and len(layout.heads) == 1:
        layout.output = None  # The head alone now tells all, however the user calls the model.
    if hints.mc_dropout and layout.task in ("embedding", "segmentation"):
        raise ValueError(f"`mc_dropout` does not apply to the task {layout.task!r}.")
    return replace(layout, mc_dropout=hints.mc_dropout)
