"""A model that says, beside each output, whether to trust it."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from copy import copy
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_ood.checks import NotHeldOutError
from lightning_ood.credibility.naming import columns_of
from lightning_ood.data.sources import (
    Labels,
    Source,
    as_inputs,
    as_loader,
    first_batched,
    is_array,
    require_distinct,
    ungrouped,
)
from lightning_ood.detectors.catalogue import Detectors
from lightning_ood.engine.calibration import calibrate
from lightning_ood.engine.core import Engine
from lightning_ood.engine.evaluation import evaluate
from lightning_ood.engine.lockstep import require_shardable
from lightning_ood.engine.options import Data, Options
from lightning_ood.engine.reference import fit_on, provenance
from lightning_ood.engine.rehearsal import reader_by_hand
from lightning_ood.engine.runtime import Runtime
from lightning_ood.engine.scoring import Fitted
from lightning_ood.model.batches import cloned
from lightning_ood.model.binding import layout_in
from lightning_ood.model.extra import Arguments, ExtraScores
from lightning_ood.model.hints import Hints
from lightning_ood.model.hooks import uncompiled
from lightning_ood.model.layout import Layout, Pool
from lightning_ood.model.weights import weights
from lightning_ood.private import (
    changes_to,
    is_compiled,
    is_exporting,
    require_exportable,
    traced_as_in_export,
)
from lightning_ood.report import Report
from lightning_ood.rows import ID, Rows
from lightning_ood.serving.adoption import adopted, reader_for
from lightning_ood.serving.judge import GraphInputs, Judge, WithInputs
from lightning_ood.suite.explanation import compared, explanation
from lightning_ood.suite.suite import DetectorSuite, fit_of, input_columns
from lightning_ood.suite.threshold import Threshold


class Guarded(NamedTuple):
    output: Any
    p_value: Tensor
    is_ood: Tensor


class GuardedModel(nn.Module):
    """`guard(x)` gives the model's output, each row's p-value, and whether it is OOD.

    It takes the model's arguments, or one array or DataFrame, and puts the model in eval mode.
    Threads may share a guard. `torch.compile`, `torch.export` and `torch.onnx.export` capture it as
    one graph, unless it has probes or extra scores. A row whose features are not finite is flagged.

    Args:
        model: The model with the weights that the suite was fitted on, in any precision. It may
            also be the network inside the fitted module, or a module around that network.
        suite: A calibrated suite.
        alpha: The share of ID rows to flag; by default the suite's.
        calibration_data: Held-out ID data to calibrate on anew. The weights may then have been
            merged, fused or quantised.
        head: For a suite fitted on features without a head: the layer that takes those features.
        layer: Instead of `head`, the layer that returns the features; `""` is the model itself.
        pool: The callback's `pool`, if that was a function, or the pooling of a suite's features
            if it was fitted without a model.
        adapt: A function that does to the model's output what the callback's `forward=` did. It is
            needed if the suite reads that output.
        extra_scores: The functions that the suite was fitted with, as a file holds no code.
        options: How to read `calibration_data`, as for `evaluate`.
    """

    _graph_inputs: GraphInputs

    def __init__(
        self,
        model: nn.Module,
        suite: DetectorSuite,
        alpha: float | None = None,
        *,
        calibration_data: Data | None = None,
        head: str | None = None,
        layer: str | None = None,
        pool: Pool | None = None,
        adapt: Callable[[Any], Any] | None = None,
        extra_scores: ExtraScores | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self._runtime = Runtime(model)
        hints = Hints(None, head, layer, pool, extra_scores=extra_scores)
        self._options = Options(hints=hints, **options)
        self.model = model = self._runtime.model
        self.suite, self._alpha = suite, suite.alpha if alpha is None else alpha
        engine = Engine(self._runtime, self._options)
        require_shardable(self._runtime.shards, suite.detectors.values())
        with engine.in_step():
            if calibration_data is not None:
                source = self._source("calibration_data", calibration_data)
                self.suite = adopted(engine, suite, source, adapt)
            layout = layout_in(model, self.suite, self._options.hints)
        if suite.provenance:
            _require_servable(layout, adapt)
        self._reader = reader_for(self._runtime, self.suite, layout, hints, adapt)
        self._compiled, self._has_probes = is_compiled(model), bool(self._reader.probes)
        self._follow_model()
        self.eval()

    @property
    def alpha(self) -> float:
        """The share of ID rows to flag."""
        return self._alpha

    @alpha.setter
    def alpha(self, alpha: float) -> None:
        fit = self._judged_by = fit_of(self.suite)
        self._judge = Judge(fit._replace(seen={}), Threshold.of(fit, alpha, self.suite.confidence))
        self._alpha = alpha
        # Not registered as a submodule, so that casting the guard leaves these buffers alone.
        vars(self)["_graph_inputs"] = GraphInputs(self._judge)

    @classmethod
    def fit(
        cls,
        model: nn.Module,
        reference_data: Data,
        calibration_data: Data,
        detectors: Detectors | None = None,
        *,
        adapt: Callable[[Any], Any] | None = None,
        **options: Any,
    ) -> Self:
        """Guard any module, with no Trainer. Save the result with `guard.suite.save(path)`.

        Under `torch.distributed` or Fabric every rank must call this. Each runs its share of the
        data, and takes rank 0's buffers.

        Args:
            model: The model, which may be wrapped by DDP or Fabric.
            reference_data: What to fit on: a loader, a dataset, a tensor or a list of batches.
            calibration_data: Held-out ID data, in any of the same forms.
            detectors: Instances or names. By default, the set for the task.
            adapt: A function that does to the model's output what `forward=` does. It is needed if
                the detectors read that output.
            options: As the callback's: `task`, `head`, `layer`, `pool`, `views`, `forward`,
                `get_labels`, `ood_label`, `ignore_index`, `alpha`, `per_class`, `confidence`,
                `tuning_data`, `combiner`, `feature_importance`, `mc_dropout`, `extra_scores`,
                `max_reference_rows` and `max_stream_rows`.
        """
        engine = Engine(
            Runtime(model), Options.of(detectors, reference_data=reference_data, **options)
        )
        like = first_batched([calibration_data, reference_data])

        def source(name: str, data: Data, labels: Labels = Labels.ID) -> Source:
            loader = as_loader(name, data, like, model, columns_of(reference_data))
            return Source(name, loader, labels)

        reference = source("reference_data", reference_data)
        held_out = source("calibration_data", calibration_data)
        known = engine.options.tuning_data
        outliers = None if known is None else source("tuning_data", known, Labels.FOREIGN)
        engine.runtime.share_buffers()
        with engine.in_step(), engine.runtime.undisturbed():
            engine.weights()
            reader = engine.probe_source(reference)
            _require_servable(reader.layout, adapt)
            fitted = fit_on(engine, reference, reader)
            suite, reader, _ = calibrate(engine, fitted, held_out, reference, outliers)
            suite.provenance = provenance(engine, reader)
        if not suite.calibration:
            raise NotHeldOutError(
                "`calibration_data` must be ID rows that are not in `reference_data`."
            )
        hints = engine.options.hints
        guard = cls(model, suite, pool=hints.pool, adapt=adapt, extra_scores=hints.extra_scores)
        guard._options = replace(engine.options, reference_data=None, tuning_data=None)
        return guard

    def evaluate(
        self,
        data: Data,
        ood_data: Mapping[str, Data | Mapping[str, Data]] | None = None,
        **options: Any,
    ) -> Report:
        """Score ID test data and any OOD sets, as the callback does in `trainer.test`.

        Under `torch.distributed` or Fabric every rank must call this, and all get the whole result.

        Args:
            data: ID data, reported as `id`.
            ood_data: Known OOD data by name, labelled or not. A nested dict is a group of sets.
            options: `forward`, `get_labels`, `ood_label`, `ignore_index` or `max_stream_rows`,
                where they differ from those of `fit`, or the guard was made from a saved suite.
        """
        engine = Engine(self._runtime, replace(self._options, **options))
        ood_data = ungrouped(ood_data)
        require_distinct([ID], ood_data, engine.options.ood_label)
        like = first_batched([data, *ood_data.values()])
        inside = self._source(ID, data, like)
        outside = [
            self._source(name, each, like, Labels.FOREIGN) for name, each in ood_data.items()
        ]
        self._check_weights()
        suite = self.suite.to(self._runtime.device)
        suite.alpha = self.alpha
        with engine.in_step(), self._runtime.undisturbed():
            if suite.provenance:
                # `adapt` only imitates `forward=`, so it must not be applied on top of it.
                reader = copy(self._reader)
                reader.adapt = None if engine.options.forward else reader.adapt
            else:
                reader = reader_by_hand(engine, suite, inside)
            return evaluate(engine, Fitted(suite, reader), [inside], outside)

    def forward(self, *args: Any, **kwargs: Any) -> Guarded:
        self._require_ready()
        if torch.compiler.is_dynamo_compiling():
            wrap = torch.compiler.disable if self._has_probes else traced_as_in_export
            inputs = self._graph_inputs
            return Guarded(*wrap(_in_graph)(self, inputs, inputs.mark, args, kwargs))
        require_exportable()
        output, rows = self._read(self._as_tensor(args), kwargs)
        judged: Any = output, *self._judge(rows)[1:]
        # An exported file that named our tuple could not be loaded without this library.
        return judged if is_exporting() else Guarded(*judged)

    @torch.no_grad()
    def explain(self, *args: Any, **kwargs: Any) -> dict[str, np.ndarray]:
        """Each row's verdict and the reasons, as columns for `pandas.DataFrame`.

        The arguments are the same as for calling the guard.

        Returns:
            `p_value`; `is_ood`; `cause`, which is `"novelty"` or `"shift"`; the `view` with the
            strongest evidence; for a flat input, the `column` most to blame; and, if the suite
            keeps reference rows, the index of the nearest one as `neighbour`.
        """
        self._require_ready()
        fit, rows = self._judge.fit, self._read(self._as_tensor(args), kwargs)[1]
        scores, p_value, is_ood = self._judge(rows)
        reasons = explanation(fit, scores, compared(fit, rows, self._reader.layout.is_table))
        return {"p_value": p_value.cpu().numpy(), "is_ood": is_ood.cpu().numpy()} | reasons

    def _require_ready(self) -> None:
        if self.model.training:
            raise ValueError(
                "The model is in training mode, where its scores differ. Call `eval()`."
            )
        if not torch.compiler.is_compiling():
            self._check_weights()
            if fit_of(self.suite) is not self._judged_by:  # The suite was calibrated again.
                self.alpha = self._alpha

    def _as_tensor(self, args: tuple) -> tuple:
        """Convert a lone array or DataFrame as `fit` does, unless the model takes no tensor."""
        takes_tensor = self._reader.layout.entries or not self.suite.provenance
        if len(args) != 1 or not is_array(args[0]) or not takes_tensor:
            return args
        return (
            self._runtime.transfer(as_inputs("x", args[0], self.model, input_columns(self.suite))),
        )

    def _read(self, args: tuple, kwargs: dict[str, Any]) -> tuple[Any, Rows]:
        args, kwargs = self._runtime.convert((args, kwargs))
        network = self._reader.network

        def forward() -> Any:
            # Probes get a copy, as they need the input unchanged and not an inference tensor.
            given = cloned((args, kwargs)) if self._has_probes else (args, kwargs)
            return self._runtime.call(network, _called, given)

        eagerly = self._compiled and not torch.compiler.is_compiling()
        with uncompiled if eagerly else nullcontext(), self._runtime.precision():
            output, rows = self._reader.run(forward, Arguments(args, kwargs))
        return output, self._judge.fit.conform(rows)

    def _source(
        self, name: str, data: Data, like: DataLoader | None = None, labels: Labels = Labels.ID
    ) -> Source:
        loader = as_loader(name, data, like, self.model, input_columns(self.suite))
        return Source(name, loader, labels)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._check_weights()
        super()._apply(fn, recurse)
        self._follow_model()
        return self

    def _follow_model(self) -> None:
        """Move the suite to the model's device, keeping its dtype, and watch the weights anew."""
        self.suite = self.suite.to(self._runtime.device)
        self.alpha = self._alpha
        self._watched = [tensor for _, tensor in weights(self.model) if not tensor.is_inference()]
        self._checked_at = self._changes()

    def _check_weights(self) -> None:
        if self._changes() != self._checked_at:
            with Engine(self._runtime, self._options).in_step():
                layout_in(self.model, self.suite, self._options.hints)
            self._checked_at = self._changes()

    def _changes(self) -> int:
        """A counter that grows with each in-place change of a weight, as by `load_state_dict`."""
        return sum(map(changes_to, self._watched))


def _called(network: nn.Module, arguments: tuple[tuple, dict[str, Any]]) -> Any:
    return network(*arguments[0], **arguments[1])


def _in_graph(
    guard: GuardedModel, inputs: GraphInputs, mark: str, args: tuple, kwargs: dict[str, Any]
) -> tuple[Any, Tensor, Tensor]:
    # The backend "eager" does not trace this function, but runs it on every call.
    tracing = torch.compiler.is_compiling() and not guard._has_probes
    with WithInputs(inputs) if tracing else nullcontext():
        output, rows = guard._read(args, kwargs)
        return output, *guard._judge(rows)[1:]


def _require_servable(layout: Layout, adapt: Callable[[Any], Any] | None) -> None:
    if layout.output and layout.source is None and adapt is None:
        raise ValueError(
            "The suite reads an output that `forward=` made from the model's. Pass that step as "
            "`adapt=lambda output: ...`."
        )
