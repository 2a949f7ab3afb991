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
    first_tensor,
    last_key,
    resized,
    rows_in,
    tensors_in,
)
from lightning_ood.model.flow import paths_of
from lightning_ood.model.hints import Hints
from lightning_ood.model.hooks import copies_of
from lightning_ood.model.layout import Layout
from lightning_ood.model.reader import Reader
from lightning_ood.model.trace import Prediction, Trace
from lightning_ood.model.views import locate_views
from lightning_ood.private import plain_name
from lightning_ood.tasks import TASKS, Task, task_named
from lightning_ood.tasks.embedding import Embedding
from lightning_ood.tasks.targets import LABELS_HINT, Clues

_PREDICTION_KEYS = ("logits", "out", "mean", "mu", "loc", "embeddings", "last_hidden_state")


def discover(
    model: nn.Module,
    run: Callable[[Any], Any],
    batch: Any,
    targets: Tensor | None,
    hints: Hints,
    get_labels: Callable[[Any], Any] | None,
) -> Layout:
    """`run(batch)` gives the model's output."""
    forward = partial(run, batch)
    trace = Trace(model, forward, batch, hints.check(model))
    is_single = first_tensor(batch) is not None and rows_in(batch) == 1
    if is_single and {len(each) for each in trace.outputs.values()} != {1}:
        # The model may have squeezed its one row away, or stacked an ensemble's members.
        targets = None if targets is None else resized(targets, 1, 2)
        return discover(model, run, resized(batch, 1, 2), targets, hints, get_labels)
    if not trace.outputs:
        raise ValueError(f"The model returned no tensor with rows. {FORWARD_HINT}")
    prediction = _prediction(trace)
    task = task_named(hints.task) if hints.task else _task(trace, prediction, targets, batch, hints)
    layout = Layout(
        task.name,
        layer=None if hints.layer is None else plain_name(hints.layer),
        pool=hints.pool_name,
        masked=False,
        stacked=prediction.stacked,
        source=trace.source(),
    )
    task.locate(layout, prediction, trace)
    _require_blind(trace, prediction, batch, lambda batch: task.find_targets(batch, get_labels))
    # Under `forward=` too, since the guard has to call the same copy.
    ran = (name for name in layout.route if trace.calls[name])
    if (outermost := next(ran, "")) and copies_of(outermost, trace.modules):
        layout.called = outermost
    if not task.dense:
        _locate_features(layout, trace, prediction)
    layout.outputs = 0 if isinstance(task, Embedding) else prediction.values.shape[1:].numel()
    locate_views(layout, *_unmistakable(trace, len(prediction.values), run, batch), hints)
    layout.entries = [name for name in layout.route if name in trace.entries]
    return _confirmed(layout, model, forward, batch, hints)


def _require_blind(
    trace: Trace, prediction: Prediction, batch: Any, find_targets: Callable[[Any], Any]
) -> None:
    """OOD rows come without labels, so a score that saw them would differ for that reason alone."""
    inputs = trace.flow.origins(trace.outputs[prediction.path])
    targets: frozenset[str] = frozenset()
    with suppress(ValueError, LookupError, TypeError):  # The passes will say what is wrong.
        targets = paths_of(find_targets, batch)
    # A model may learn from its input alone.
    if inputs & targets and next(iter(tensors_in(batch))) not in targets:
        raise ValueError(
            f"The model's output depends on item {min(inputs & targets)} of the batch, which seems "
            f"to be the labels. If it is, leave it out: {FORWARD_HINT} If not: {LABELS_HINT}."
        )


def _unmistakable(
    trace: Trace, rows: int, run: Callable[[Any], Any], batch: Any
) -> tuple[Trace, int]:
    """A trace and its rows, with fewer of those if sequences are as long as the batch is large."""
    shapes = [step.shape for step in trace.steps if len(step.shape) == 3]
    sizes = {size for shape in shapes for size in shape}
    fewer = next((count for count in range(rows - 1, 1, -1) if count not in sizes), None)
    if fewer and any(shape[0] == shape[1] == rows for shape in shapes):
        part = resized(batch, rows, fewer)
        # A batch that cannot be cut like this is taken to have its rows first throughout.
        with suppress(RuntimeError, ValueError, IndexError):
            shorter = Trace(trace.modules[""], partial(run, part), part, trace.named_heads)
            if len(_prediction(shorter).values) == fewer:
                return shorter, fewer
    return trace, rows


def _prediction(trace: Trace) -> Prediction:
    outputs, named = trace.outputs, trace.named_heads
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
        raise ValueError(
            f"The model returns the results of {[call.name for call, _ in makers.values()]}. Name "
            "the one that predicts with `head=`, or list an ensemble's members there. Return a "
            "regressor's log-variance under the key 'log_var', or as a variance."
        )
    for path, (call, link) in makers.items():
        return Prediction(path, outputs[path], [call], link)
    return Prediction(paths[0], outputs[paths[0]], [])


def _task(
    trace: Trace, prediction: Prediction, targets: Tensor | None, batch: Any, hints: Hints
) -> Task:
    values, inputs = prediction.values, first_tensor(batch)
    classifies = trace.named_heads or trace.form_of(values, softmax=True) != "identity"
    clues = Clues(values, targets, prediction.link or ("identity" if classifies else None))
    matching = [task for task in TASKS.values() if task.matches(clues)]
    if inputs is not None and inputs.shape == values.shape and targets is None:  # An autoencoder.
        matching = [] if hints.layer is None else [TASKS[Embedding.name]]
    if len(matching) != 1:
        found = "no targets"
        if targets is not None:
            found = f"{targets.dtype} targets of shape {list(targets.shape)}"
        raise ValueError(
            f"The task cannot be told from outputs of shape {list(values.shape)} and {found}. "
            f"Set `task=` to one of {', '.join(TASKS)}; or, if those are not the targets, pass "
            "`get_labels=lambda batch: ...`."
        )
    return matching[0]


def _locate_features(layout: Layout, trace: Trace, prediction: Prediction) -> None:
    if layout.layer is not None:
        shape = trace.shape_of(layout.layer)
        if shape is None or trace.calls[layout.layer] != 1:
            raise ValueError(
                f"`layer` must return a tensor once in a forward pass, but {layout.layer!r} ran "
                f"{trace.calls[layout.layer]} times. Name a module around it."
            )
    else:
        inputs = [c.features for c in trace.linear if (c.name, c.call) in layout.heads]
        shape = (inputs[0] if inputs else prediction.values).shape
    if len(shape) > 2:
        if layout.layer is not None or not layout.heads:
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
    predicted = rows.means if "means" in rows else rows.logits
    layout.outputs = 0 if predicted is None else predicted.shape[1]
    if (head := reader.head()) and "logits" in rows:
        layout.scale = head.factor_to(rows.features, rows.logits)
    if layout.scale is not None and len(layout.heads) == 1:
        layout.output = None  # The head alone now tells all, however the user calls the model.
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
