"""Finding a model's task, head and features from one batch. It checks, and never guesses."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_ood.model.batches import (
    FORWARD_HINT,
    LABEL_KEYS,
    as_items,
    first_tensor,
    last_key,
    resized,
    row_counts,
    rows_in,
    tensors_in,
    usual_targets,
)
from lightning_ood.model.flow import paths_of
from lightning_ood.model.hints import Hints
from lightning_ood.model.hooks import copies_of
from lightning_ood.model.layout import Layout
from lightning_ood.model.reader import Reader
from lightning_ood.model.trace import Prediction, Trace, UnknownOutputError
from lightning_ood.model.views import locate_views
from lightning_ood.private import plain_name
from lightning_ood.tasks import TASKS, Task, task_named
from lightning_ood.tasks.embedding import Embedding
from lightning_ood.tasks.generic import Generic
from lightning_ood.tasks.targets import LABELS_HINT, Clues

_PREDICTION_KEYS = ("logits", "out", "mean", "mu", "loc", "embeddings", "last_hidden_state")


def discover(
    model: nn.Module,
    run: Callable[[Any], Any],
    batch: Any,
    targets: Tensor | None,
    hints: Hints,
    get_labels: Callable[[Any], Any] | None,
    is_partial: bool = False,
) -> Layout:
    """Find the model's layout by tracing `run(batch)`, which returns the model's output.

    Args:
        is_partial: That output only feeds further layers, so it is no prediction.
    """
    forward = partial(run, batch)
    trace = Trace(model, forward, batch, hints.check(model))
    is_single = first_tensor(batch) is not None and rows_in(batch) == 1
    if is_single and {len(each) for each in trace.outputs.values()} != {1}:
        # The model may have squeezed its one row away, or stacked an ensemble. Two rows tell which.
        twice = resized(batch, 1, 2)
        if rows_in(twice) == 2 and not trace.listed:
            targets = None if targets is None else resized(targets, 1, 2)
            return discover(model, run, twice, targets, hints, get_labels, is_partial)
    layout = Layout(
        hints.task or Generic.name,
        layer=None if hints.layer is None else plain_name(hints.layer),
        pool=hints.pool_name,
        masked=False,
        source=trace.source(),
        listed=bool(trace.listed),
    )
    try:
        prediction = _prediction(trace, hints.task)
        task = task_named(layout.task)
        if hints.task is None:
            task = _task(trace, prediction, targets, batch, hints, is_partial)
        known = replace(layout, task=task.name, stacked=prediction.stacked)
        task.locate(known, prediction, trace)
        layout, predicted = known, trace.outputs[prediction.path]
    except UnknownOutputError:
        if layout.task != Generic.name:
            raise
        task, prediction, predicted = TASKS[Generic.name], None, None
    labels = label_paths(task, batch, get_labels)
    _require_blind(trace, predicted, labels)
    # If the network has copies, note which one ran, even under `forward=`: the guard must call it.
    ran = (name for name in layout.route if trace.calls[name])
    if (outermost := next(ran, "")) and copies_of(outermost, trace.modules):
        layout.called = outermost
    is_encoder = isinstance(task, Embedding) and layout.output is not None
    wants_features = not (task.dense or layout.heads or layout.layer is not None or is_encoder)
    if not task.dense and not wants_features:
        _locate_features(layout, trace, prediction)
    if prediction is not None and task.predicts:
        layout.outputs = prediction.values.shape[1:].numel()
    rows = _rows(trace, batch) if prediction is None else len(prediction.values)
    viewed, rows = _unmistakable(trace, rows, run, batch)
    viewed.forget(labels)
    locate_views(layout, viewed, rows, hints, wants_features)
    if wants_features and layout.last_layer is None:
        raise ValueError(
            "No layer of the model gets features with a row for each input. Name a module that "
            f"returns those with `layer=`. {FORWARD_HINT}"
        )
    if layout.last_layer is not None and layout.last_layer.ndim == 3:
        layout.masked = layout.pool != "custom"
    layout.entries = [name for name in layout.route if name in trace.entries]
    return _confirmed(layout, model, forward, batch, hints)


def _rows(trace: Trace, batch: Any) -> int:
    """The row count, if the prediction is unknown. The output helps with time-first batches."""
    sizes = {len(each) for each in trace.outputs.values()}
    agrees = len(sizes) == 1 and sizes <= row_counts(batch)
    return trace.listed or (sizes.pop() if agrees else rows_in(batch))


def label_paths(task: Task, batch: Any, get_labels: Callable[[Any], Any] | None) -> frozenset[str]:
    """The paths of the labels in the batch. Empty if the model's input is its own target."""
    find: Callable[[Any], Any] = partial(task.find_targets, get_labels=get_labels)
    if task.name == Generic.name:  # This task ignores most targets, but they are still labels.
        find = get_labels or usual_targets
    paths: frozenset[str] = frozenset()
    with suppress(ValueError, LookupError, TypeError):  # A later pass reports the error.
        paths = paths_of(find, batch)
    inputs = (path for path in tensors_in(as_items(batch)) if last_key(path) not in LABEL_KEYS)
    return frozenset() if next(inputs, None) in paths else paths


def _require_blind(trace: Trace, predicted: Tensor | None, labels: frozenset[str]) -> None:
    """Refuse an output that depends on the labels. OOD rows have none, so scores would leak."""
    seen = trace.flow.origins(predicted) & labels
    if predicted is None and all(step.origins & labels for step in trace.steps if step.given):
        seen = labels & trace.flow.origins(trace.outputs)
    if seen:
        raise ValueError(
            f"The model's output depends on item {min(seen)} of the batch, which seems "
            f"to be the labels. If it is, leave it out: {FORWARD_HINT} If not: {LABELS_HINT}."
        )


def _unmistakable(
    trace: Trace, rows: int, run: Callable[[Any], Any], batch: Any
) -> tuple[Trace, int]:
    """A trace whose batch axis is unambiguous, and its number of rows.

    If the sequence length equals the batch size, the model is traced again on fewer rows.
    """
    shapes = [step.shape for step in trace.steps if len(step.shape) == 3]
    sizes = {size for shape in shapes for size in shape}
    fewer = next((count for count in range(rows - 1, 1, -1) if count not in sizes), None)
    if fewer and any(shape[0] == shape[1] == rows for shape in shapes):
        part = resized(batch, rows, fewer)
        # A batch that cannot be cut like this is assumed to be batch-first throughout.
        with suppress(RuntimeError, ValueError, IndexError):
            shorter = Trace(trace.modules[""], partial(run, part), part, trace.named_heads)
            if any(fewer in each.shape[:2] for each in shorter.outputs.values()):
                return shorter, fewer
    return trace, rows


def _prediction(trace: Trace, task: str | None) -> Prediction:
    """Find the tensor in the output that is the prediction, and the head that made it."""
    outputs, named = trace.outputs, trace.named_heads
    if not outputs or task == Generic.name:
        raise UnknownOutputError(f"The model returned no tensor with rows. {FORWARD_HINT}")
    usual = [path for key in _PREDICTION_KEYS for path in outputs if last_key(path) == key]
    paths = usual[:1] or list(outputs)
    if members := trace.members_of(outputs[paths[0]]):
        calls = [call for call, _ in members]
        return Prediction(paths[0], outputs[paths[0]][0], calls, members[0][1], stacked=True)
    makers = {path: maker for path in paths if (maker := trace.maker_of(outputs[path]))}
    if named:
        last = {call.name: call for call in trace.linear}
        if not set(named) <= set(last):
            raise ValueError(f"`head` names {named}, not all of which ran. {trace.candidates()}.")
        found = [last[name] for name in named]
        for path in paths:
            if link := found[0].link_to(outputs[path]):
                return Prediction(path, outputs[path], found, link)
        alike = [p for p in paths if outputs[p].shape[-1] == found[0].result.shape[-1]]
        path = (alike or paths)[0]
        return Prediction(path, outputs[path], found)
    # A returned embedding that feeds the head is not a second head.
    inputs = [call.features for call, _ in makers.values()]
    makers = {p: m for p, m in makers.items() if not any(m[0].result.equal(x) for x in inputs)}
    if len(makers) > 1:
        raise UnknownOutputError(
            f"The model returns the results of {[call.name for call, _ in makers.values()]}. Name "
            "the one that predicts with `head=`, or list an ensemble's members there. Return a "
            "regressor's log-variance under the key 'log_var', or as a variance."
        )
    for path, (call, link) in makers.items():
        return Prediction(path, outputs[path], [call], link)
    return Prediction(paths[0], outputs[paths[0]], [])


def _task(
    trace: Trace,
    prediction: Prediction,
    targets: Tensor | None,
    batch: Any,
    hints: Hints,
    is_partial: bool,
) -> Task:
    """The one task that matches the prediction and the targets."""
    values, inputs = prediction.values, first_tensor(batch)
    if trace.listed and len(trace.outputs) > 1:
        raise UnknownOutputError("The model returns several tensors for each image.")
    if is_partial and values.ndim <= 3 and not trace.named_heads:
        return TASKS[Embedding.name]
    are_probabilities = values.ndim != 3 and trace.form_of(values, softmax=True) != "identity"
    link = prediction.link or ("identity" if trace.named_heads or are_probabilities else None)
    clues = Clues(values, targets, link, trace, prediction.path)
    matching = [task for task in TASKS.values() if task.matches(clues)]
    if inputs is not None and inputs.shape == values.shape and targets is None:  # An autoencoder.
        matching = [] if hints.layer is None else [TASKS[Embedding.name]]
    if len(matching) != 1:
        raise UnknownOutputError("The output and the targets fit no one task.")
    return matching[0]


def _locate_features(layout: Layout, trace: Trace, prediction: Prediction | None) -> None:
    """Check the named layer, and set the features' channel axis and whether they need a mask."""
    if layout.layer is not None:
        shape = trace.shape_of(layout.layer)
        if shape is None or trace.calls[layout.layer] != 1:
            raise ValueError(
                f"`layer` must return a tensor once in a forward pass, but {layout.layer!r} ran "
                f"{trace.calls[layout.layer]} times. Name a module around it."
            )
    else:
        assert prediction is not None
        inputs = [c.features for c in trace.linear if (c.name, c.call) in layout.heads]
        shape = (inputs[0] if inputs else prediction.values).shape
    if len(shape) > 2:
        if layout.layer is not None or not layout.heads:
            layout.channel_axis = trace.channel_axis(layout.layer, shape)
        layout.masked = len(shape) == 3 and layout.pool != "custom"  # `_confirmed` checks this.


def _confirmed(
    layout: Layout, model: nn.Module, forward: Callable[[], Any], batch: Any, hints: Hints
) -> Layout:
    """Try the layout on the batch, to check it and settle the mask and the logits' scale."""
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
    predicted = rows.means if "means" in rows else rows.logits
    layout.outputs = 0 if predicted is None else predicted.shape[1]
    if (head := reader.head()) and "logits" in rows:
        layout.scale = head.factor_to(rows.features, rows.logits)
    if layout.scale is not None and len(layout.heads) == 1:
        layout.output = None  # The head gives the logits, however the user calls the model.
    if hints.mc_dropout and (predicted is None or reader.task.dense):
        raise ValueError(f"`mc_dropout` does not apply to the task {layout.task!r}.")
    if hints.mc_dropout:
        twice = Reader(model, replace(layout, mc_dropout=2), hints.pool)
        if torch.equal(*twice.run(forward, batch)[1].members.unbind(1)):
            raise ValueError(
                "`mc_dropout` gives the same result on every draw, as no `nn.Dropout` layer runs "
                "before the output. Dropout inside fused attention cannot be switched on."
            )
    return replace(layout, mc_dropout=hints.mc_dropout)
