"""Running the detectors' probes and the user's extra scores with each batch."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn

from lightning_ood.checks import as_float
from lightning_ood.detectors import Detector, ProbingDetector
from lightning_ood.model.batches import (
    LABEL_KEYS,
    as_items,
    cloned,
    last_key,
    places_in,
    tensors_in,
)
from lightning_ood.model.extra import Arguments, ExtraScores, laid_out, outline, sources_of
from lightning_ood.model.hooks import Recording
from lightning_ood.model.layout import Layout
from lightning_ood.model.probe_pass import Pass
from lightning_ood.rows import PROBED, Rows

if TYPE_CHECKING:
    from lightning_ood.model.reader import Reader


class Probes:
    """The probing detectors and extra scores that a layout names. Falsy if there are none.

    Args:
        precision: The context in which the model runs.
    """

    def __init__(
        self,
        layout: Layout,
        detectors: Iterable[Detector],
        extra_scores: ExtraScores | None,
        precision: Callable[[], AbstractContextManager] = nullcontext,
    ) -> None:
        self._functions, self._precision = dict(extra_scores or {}), precision
        if lacking := [name for name in layout.extra_scores if name not in self._functions]:
            raise ValueError(
                f"The suite was fitted with the extra scores {lacking}, and a file holds no code. "
                "Pass the same `extra_scores=` again."
            )
        if further := [name for name in self._functions if name not in layout.extra_scores]:
            raise ValueError(
                f"The suite was fitted without the extra scores {further}. Leave them out, or fit "
                "it again with them."
            )
        probing = (each for each in detectors if isinstance(each, ProbingDetector))
        self.detectors = [each for each in probing if each.name in layout.probes]
        self.needs: dict[str, list[str]] = {}
        for detector in self.detectors:
            for need in detector.needs:
                self.needs.setdefault(need, []).extend(layout.probes[detector.name])

    def __bool__(self) -> bool:
        return bool(self.detectors or self._functions)

    def run(self, reader: "Reader", forward: Callable[[], Any], batch: Any) -> tuple[Any, Rows]:
        """The model's output, and its rows with a view for each probe and extra score."""
        if torch.compiler.is_compiling():
            names = [*(each.name for each in self.detectors), *self._functions]
            raise ValueError(
                f"{names} run code of their own around the model, so this guard cannot be "
                "exported. Call it as it is, or fit one without them."
            )
        wants_graph, found = torch.is_grad_enabled(), dict[str, Any]()
        with torch.inference_mode(False), torch.set_grad_enabled(wants_graph):
            run = Pass(reader, forward, batch, self.needs)
            for detector in self.detectors:
                layers = reader.layout.probes[detector.name]
                with run.shown(layers, "gradients" in detector.needs) as shown:
                    found[detector.name] = detector.probe(shown)
            output, rows = run.output, run.plain_rows
            del run  # Frees its autograd graph and feature maps.
            found |= {name: self._extra(name, reader, batch, rows) for name in self._functions}
        if not wants_graph and "gradients" in self.needs:
            output = apply_to_collection(output, Tensor, Tensor.detach, allow_frozen=True)
        views = dict(rows.views)
        for name, view in found.items():
            parts = (
                {f":{k}": v for k, v in view.items()} if isinstance(view, Mapping) else {"": view}
            )
            views |= {f"{PROBED}{name}{k}": _as_view(name, v, rows) for k, v in parts.items()}
        return output, rows.replace(views=views)

    def _extra(self, name: str, reader: "Reader", batch: Any, rows: Rows) -> Tensor:
        given = cloned(_as_the_data(reader.layout, reader.network, batch))
        try:
            with torch.no_grad(), self._precision():
                scores = self._functions[name](reader.model, given)
        except Exception as error:
            error.add_note(
                f"This is in the extra score {name!r}. Its batch is laid out as the reference "
                "data's, with None for the labels and, in a guard, for all that the model does "
                "not take."
            )
            raise
        scores = as_float(scores, f"extra_scores[{name!r}]")
        if scores.shape not in ((len(rows),), (len(rows), 1)):
            raise ValueError(
                f"The extra score {name!r} must give one number for each row, but gave shape "
                f"{list(scores.shape)} for {len(rows)} rows. Reduce over all axes but the first."
            )
        return scores


def _as_view(name: str, values: Any, rows: Rows) -> Tensor:
    if not isinstance(values, Tensor) or values.ndim not in (1, 2) or len(values) != len(rows):
        found = list(values.shape) if isinstance(values, Tensor) else type(values).__name__
        raise ValueError(
            f"The probe of {name!r} must give `[rows]`, `[rows, width]` or a dict of those, but "
            f"gave {found} for {len(rows)} rows."
        )
    return values.detach().to(rows.device, rows.dtype, copy=True).reshape(len(rows), -1)


def _as_the_data(layout: Layout, network: nn.Module, batch: Any) -> Any:
    """Rebuild a batch in the reference data's structure, with None for the labels.

    One extra score function then serves labelled data, bare inputs and the guard's arguments.
    """
    assert layout.batch is not None
    if isinstance(batch, Arguments):
        given = batch.places(network)
        present = {path: [at for at in ats if at in given] for path, ats in layout.sources.items()}
        places = {path: given[ats[0]] for path, ats in present.items() if ats}
        if not places:
            raise ValueError(
                "The guard cannot give `extra_scores` a batch, as the model's arguments were no "
                "parts of one. Move what `forward=` does to the input into the model."
            )
        return laid_out(layout.batch, places)
    places = places_in(batch)
    if layout.sources and not places.keys() & layout.sources.keys():
        places = {next(iter(layout.sources)): as_items(batch)[0]}
    return laid_out(layout.batch, places)


def settle(
    reader: "Reader", forward: Callable[[], Any], batch: Any, labels: frozenset[str]
) -> None:
    """Complete a new layout for its probes and extra scores, by running the model again."""
    layout = reader.layout

    def note(module: nn.Module, args: tuple, kwargs: dict[str, Any], _: None) -> dict[str, Any]:
        return Arguments(*cloned((args, kwargs))).places(module)

    takers = {name: reader.modules[name] for name in (layout.called, *layout.entries)}
    taps: Any = {n: (m, lambda *call, m=m: note(m, *call)) for n, m in takers.items()}
    with Recording(taps if layout.extra_scores else {}, taps) as calls:
        rows = reader.reading(replace(layout, views=layout.layers)).run(forward, batch, True)[1]
    if layout.extra_scores:
        given: Any = next((calls.kept[name][-1] for name in takers if calls.kept[name]), {})
        layout.sources = sources_of(batch, labels, given)
        unused = tensors_in(as_items(batch)).keys() - layout.sources.keys()
        layout.batch = outline(batch, labels | {at for at in unused if last_key(at) in LABEL_KEYS})
    if reader.probes and (changed := reader.probes.needs.get("other_maps")):
        _require_effect(Pass(reader, forward, batch, {"maps": changed}), changed)
    if layout.scale is not None:
        alike = {n: x for n, x in rows.views.items() if x.shape == rows.features.shape}
        tolerance = 1e-2 * rows.features.norm()  # Allows for half precision.
        pooled = (name for name, x in alike.items() if (x - rows.features).norm() < tolerance)
        layout.pooled_layer = next(pooled, None)


def _require_effect(run: Pass, layers: list[str]) -> None:
    """Refuse any of these layers whose map can be changed without changing the output."""
    with run.shown(layers, gradients=False) as shown:
        for name, maps in shown.maps.items():
            if shown.again(maps={name: 1 - maps}).first_column.equal(shown.rows.first_column):
                raise ValueError(
                    f"A detector changes the map of {name!r}, which has no effect on the model's "
                    "output, as when only an RNN's last state is used. Name other `layers=`."
                )
