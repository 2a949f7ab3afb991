"""Choosing the views: where to read a model besides its head, at the input and inner stages."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from torch import Tensor, nn

from lightning_ood.detectors import ProbingDetector
from lightning_ood.model.hints import Hints
from lightning_ood.model.hooks import ancestors
from lightning_ood.model.layout import Layout, View
from lightning_ood.model.pooling import usual_channel_axis
from lightning_ood.model.trace import Arrival, Step, Trace
from lightning_ood.private import plain_name
from lightning_ood.rows import INPUT, PERPLEXITY, TABLE_COLUMNS
from lightning_ood.tasks import task_named

_PARTS = 4
_MAX_WIDTH = 512
_MAX_FEATURES = 2048
_SERIES_VALUES = 2048


def locate_views(
    layout: Layout, trace: Trace, rows: int, hints: Hints, wants_features: bool
) -> None:
    """Fill in the named views or, without names, the default ones.

    Args:
        wants_features: Also find the features, as no head or named layer gives them.
    """
    first = next((each for each in trace.arrivals if each.is_numeric), None)
    given = _input_view(trace, rows, layout.outputs, first)
    layout.padding = _padding(trace, rows, given)
    own, layout.views = layout.views, {}  # `own` holds the views that the task added.
    if wants_features:
        layout.last_layer = _last_layer(layout, trace, rows)
    if hints.views is None:
        found = {step.name: view for step, view in _stages(layout, trace, rows)}
        layout.views = (found if given is None else {INPUT: given} | found) | own
        for view in layout.views.values():
            view.max_width = _MAX_WIDTH
    for name in (
        *(hints.views or ()),
        *([hints.layer] if hints.layer and not layout.layer else ()),
    ):
        if name == PERPLEXITY and name not in own:
            raise ValueError("Only a causal language model has a perplexity.")
        named = {INPUT: given, **own}.get(name) or _named_view(trace, rows, name)
        layout.views[name] = _required(named, name)
    is_profiled = given is not None and given.ndim == 2 and 0 < given.width <= _MAX_WIDTH
    if given is not None and is_profiled and hints.profile_width in (None, given.width):
        layout.views[INPUT], layout.profiled = given, INPUT
    layout.extra_scores = hints.extra_digests
    for detector in hints.probing:
        _locate_probe(layout, trace, rows, detector, given)


def _locate_probe(
    layout: Layout, trace: Trace, rows: int, detector: ProbingDetector, given: View | None
) -> None:
    """Check that the model meets a probing detector's needs, and record the layers it reads."""
    name, task = detector.name, task_named(layout.task)
    has_logits = task.has_logits and not task.dense
    outputs = {"logits": has_logits, "softmax": has_logits and task.softmax}
    if lacking := [need for need in detector.needs if not outputs.get(need, True)]:
        raise ValueError(
            f"The detector {name!r} needs {lacking[0]} for each input, which a model of the task "
            f"{layout.task!r} does not give."
        )
    if "input" in detector.needs:
        layout.inputs = _changeable_inputs(layout, trace, rows, name)
    if (layers := detector.layers) is None:
        stages = [step for step, _ in _stages(layout, trace, rows)]
        usable = _usable_steps(layout, trace, rows, with_features=True)
        if usable and (not stages or usable[-1][0].depth > stages[-1].depth):
            stages.append(usable[-1][0])
        maps = [
            step.name
            for step, view in usable
            if step.shape.numel() > rows * _width(step, view, rows, None)
            and not _is_spent(trace, step)
        ]
        layers = detector.choose_layers([step.name for step in stages], maps)
    if INPUT in layers and "maps" in detector.needs:
        raise ValueError(f"{name!r} reads layers' whole outputs, and {INPUT!r} is no layer.")
    layout.probes[name] = list(layers)
    for layer in layers:
        view = given if layer == INPUT else _named_view(trace, rows, layer)
        layout.layers[layer] = _required(view, layer)


def _is_spent(trace: Trace, step: Step) -> bool:
    """Whether later layers ran between the making of this output and the module's return.

    BERT's pooler, for example, has already read the tokens when BERT returns them.
    """
    # Weak references to one tensor are the same object, even after the tensor is freed.
    return any(each.tensor is step.tensor and each.depth < step.depth for each in trace.steps)


def _changeable_inputs(layout: Layout, trace: Trace, rows: int, detector: str) -> list[View]:
    first = next((each for each in trace.arrivals if each.tensor.is_floating_point()), None)
    if (view := _input_view(trace, rows, layout.outputs, first)) is None or first is None:
        raise ValueError(
            f"The detector {detector!r} changes the input along a gradient, so the model must get "
            "a floating-point tensor with a row for each input. Token ids have no gradient."
        )
    return [replace(view, module=name) for name in _takers(trace, first)]


def _required(view: View | None, name: str) -> View:
    if view is None:
        raise ValueError(
            f"The view {name!r} has no floating-point tensor with a row for each input. Name "
            "a module that returns one; for token ids, their embedding."
        )
    return view


def _last_layer(layout: Layout, trace: Trace, rows: int) -> View | None:
    """The view of the last layer whose input has features for each row, skipping an adapter."""
    found, length = [], _padded_length(layout, trace, rows)
    for step in reversed(trace.steps):
        if step.given is None or step.call or not step.from_input:
            continue
        if (view := _output_view(trace, rows, step.given)) is not None:
            if view.form == "pooled" and not view.rows:
                view.channels = 1 if hasattr(trace.modules[step.name], "kernel_size") else -1
            if width := _width(step.given, view, rows, length):
                found.append((width, step, view))
    if len(found) >= 3:  # A low-rank adapter projects down and up again, beside its base layer.
        (rank, up, _), (width, down, _), (base_width, base, _) = found[:3]
        if up.shape == base.shape and width == base_width and down.shape[-1] == rank < width:
            found = found[2:]
    return replace(found[0][2], max_width=_MAX_FEATURES) if found else None


def _width(step: Step, view: View, rows: int, padded_length: int | None) -> int:
    """The width of a step's pooled vectors, or 0 if padding could not be masked out of them."""
    channels = step.shape[view.channels] if view.form == "pooled" else step.shape[1:].numel()
    positions = step.shape.numel() // max(rows * channels, 1)
    is_other = view.form == "pooled" and positions != padded_length and not step.packed
    return 0 if padded_length and is_other else channels


def _named_view(trace: Trace, rows: int, name: str) -> View | None:
    step = next((each for each in trace.steps if each.name == plain_name(name)), None)
    return step and _output_view(trace, rows, step)


def _output_view(trace: Trace, rows: int, step: Step) -> View | None:
    if not step.shape:
        return None
    axis = 0 if step.packed else _row_axis(rows, step.shape)
    if axis is None or not step.is_floating or (axis == 1 and len(step.shape) == 2):
        return None
    if len(step.shape) <= 2:
        return View(step.name, "flat", len(step.shape))
    channels = -1 if axis or step.packed else trace.channel_axis(step.name, step.shape)
    return View(
        step.name, "pooled", len(step.shape), axis, channels or usual_channel_axis(len(step.shape))
    )


def _row_axis(rows: int, shape: Sequence[int]) -> int | None:
    """The batch axis: 0, or 1 for time-first sequences. None if neither has size `rows`."""
    axes = (0, 1) if len(shape) in (2, 3) else (0,)
    return next((axis for axis in axes if shape[axis] == rows), None)


def _stages(layout: Layout, trace: Trace, rows: int) -> list[tuple[Step, View]]:
    """The default inner views: the stem, then one module in each further quarter of the depth.

    Depth counts layers with weights. Each quarter gives its last outermost module, whose output is
    on the trunk and not inside a residual branch, and comes after the activation.
    """
    usable = _usable_steps(layout, trace, rows)
    if not usable:
        return []

    def outermost(first: float, last: float) -> list[tuple[Step, View]]:
        within = [each for each in usable if first < each[0].depth <= last]
        levels = [sum(n in trace.calls for n in ancestors(step.name)) for step, _ in within]
        return [each for each, level in zip(within, levels, strict=True) if level == min(levels)]

    deepest = usable[-1][0].depth
    stem = outermost(0, max(usable[0][0].depth, deepest / _PARTS))[0][0].depth
    bounds = [0, *(stem + (deepest - stem) * part / _PARTS for part in range(_PARTS + 1))]
    return [found[-1] for part in pairwise(bounds) if (found := outermost(*part))]


def _usable_steps(
    layout: Layout, trace: Trace, rows: int, with_features: bool = False
) -> list[tuple[Step, View]]:
    """The first calls of modules that lead from the input towards the features."""
    last = (layout.last_layer.module, 0) if layout.last_layer else None
    places = [*layout.heads, last]
    ends = [s for s in trace.steps if s.name == layout.layer or (s.name, s.call) in places]
    steps = trace.steps[: trace.steps.index(ends[-1])] if ends else trace.steps
    if layout.layer is None and not ends and layout.outputs:  # A segmenter's logits are no stage.
        steps = [step for step in steps if step.depth < trace.depth]
    last_depth = steps[-1].depth if steps else 0
    usable, length = [], _padded_length(layout, trace, rows)
    for step in steps:
        if step.call or not (step.name and step.depth and step.from_input):
            continue
        if step.name in (INPUT, *layout.calls) or (view := _output_view(trace, rows, step)) is None:
            continue
        channels = _width(step, view, rows, length)
        are_features = step.shape.numel() == rows * channels and step.depth == last_depth
        if channels > 1 and (with_features or not are_features):
            usable.append((step, view))
    return usable


def _padded_length(layout: Layout, trace: Trace, rows: int) -> int | None:
    """How many positions the batch's sequences have, if some of those may be padding."""
    masks = [mark for mark in trace.marks if mark.ndim == 2]
    if masks or layout.padding is None:
        return masks[0].shape[1] if masks else None
    sequences = next(each for each in trace.arrivals if each.name == layout.padding.module)
    return layout.padding.as_sequences(sequences.tensor).shape[1]


def _takers(trace: Trace, first: Arrival) -> list[str]:
    """The modules that get this input unchanged. The last runs whichever one a step calls."""
    same = [each for each in trace.arrivals if each.source is first.source]
    return [each.name for each in same if each.tensor.allclose(first.tensor, 0, 0, True)]


def _input_view(trace: Trace, rows: int, outputs: int, first: Arrival | None) -> View | None:
    """The view of the model's input, with its axes taken as the first layer takes them."""
    if first is None:
        return None
    name, shape = _takers(trace, first)[-1], first.tensor.shape
    layer = trace.first_layer
    if (axis := _row_axis(rows, shape)) is None or (axis == 1 and len(shape) == 2):
        return None
    widths = (getattr(layer, each, None) for each in ("in_features", "in_channels", "input_size"))
    width, values = next(filter(None, widths), None), shape.numel() // rows
    slides = width == 1 and isinstance(layer, nn.Conv1d | nn.RNNBase)
    slides = slides or bool(trace.marks) or values > _SERIES_VALUES * 2
    if not axis and (values == width or (len(shape) <= 2 and not slides)):
        # A network with up to two outputs keeps next to nothing of its input, however wide that is.
        # The same is assumed if the output is not read, in which case `outputs` is 0.
        leads = values <= TABLE_COLUMNS or outputs <= 2
        return View(name, "flat", len(shape), width=values, leads=leads)
    order = (1, -1) if hasattr(layer, "kernel_size") else (-1, 1)
    fitting = [each for each in order if shape[each] == width and len(shape) > 2]
    if len(shape) == 2 or (len(shape) == 3 and width == 1 and not fitting):
        channels = 0
    else:
        channels = -1 if axis else (fitting or sorted(order, key=lambda each: shape[each]))[0]
    is_series = len(shape) - (channels != 0) == 2
    leads = is_series and values <= _SERIES_VALUES
    return View(name, "series" if is_series else "image", len(shape), axis, channels, leads=leads)


def _padding(trace: Trace, rows: int, given: View | None) -> View | None:
    """The view that finds padding from the input's values: a pad id, or a series' zeros."""
    layer, last = trace.first_layer, trace.arrivals[-1] if trace.arrivals else None
    if (
        isinstance(layer, nn.Embedding | nn.EmbeddingBag)
        and last is not None
        and last.tensor.ndim == 2
    ):
        if (axis := _row_axis(rows, last.tensor.shape)) is None:
            return None
        ids = last.tensor.movedim(axis, 0)
        value = _repeated_end(ids) if layer.padding_idx is None else layer.padding_idx
        return View(last.name, "series", 2, axis, 0, pad=value)
    if given is None or given.form != "series":
        return None
    series = given.as_sequences(next(each.tensor for each in trace.arrivals if each.is_numeric))
    padded = trace.marks or (series[:, [0, -1]] == 0).all(2).any()
    return replace(given, pad=0) if padded else None


def _repeated_end(ids: Tensor) -> int:
    """Guess the pad id: the commonest id that is doubled at a sequence's end, or else 0."""
    ends = ids[:, -1][(ids[:, -2:] == ids[:, -1:]).all(1)]
    return int(ends.cpu().mode().values) if len(ends) and ids.shape[1] > 1 else 0
