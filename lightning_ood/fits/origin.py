"""What a fit was made from, apart from its weights, so that it is not reused on other data."""

import hashlib
from contextlib import suppress
from typing import Any

from lightning_ood import distributed
from lightning_ood.checks import NotFittedError
from lightning_ood.data.shares import digest, spread_rows
from lightning_ood.data.sources import Datasets, Source
from lightning_ood.engine.core import Engine, naming
from lightning_ood.engine.options import Options
from lightning_ood.model.batches import cloned
from lightning_ood.suite.schema import Provenance


def left_out(options: Options) -> dict[str, float | None]:
    """The labels whose rows a fit leaves out, by option. The default `ignore_index` gives None."""
    ignored = None if options.ignore_index == Options.ignore_index else options.ignore_index
    return {"ood_label": options.ood_label, "ignore_index": ignored}


def leaves_out_the_same(made: Provenance, options: Options) -> bool:
    """Whether the saved fit also left out these options' labels, or cannot have met them."""
    classes = range(made["layout"]["outputs"])
    return made["left_out"] is None or all(
        label in (None, made["left_out"][option])
        or (made["left_out"][option] is None and bool(classes) and label not in classes)
        for option, label in left_out(options).items()
    )


def data_digests(engine: Engine, data: Datasets, token: str) -> list[str]:
    """Digests of the reference and calibration data that the job supplies, as rank 0 reads it.

    Args:
        token: Hashed in place of any functions among the options, which cannot be compared.
    """
    options, sources = engine.options, []
    with distributed.together():
        with suppress(NotFittedError):  # The job may have no data in this stage.
            if options.reference_data is None and (reference := data.reference()):
                sources.append(reference)
                held_out = data.calibration() if options.calibration_data is None else None
                if held_out and held_out.loader is not data.evaluated()[0].loader:
                    sources.append(held_out)
        has_functions = any(
            map(callable, (options.forward, options.get_labels, options.hints.pool))
        )
        limits = options.max_stream_rows, options.max_reference_rows
        how = has_functions and token, left_out(options), limits
        described = [repr((how, _describe(engine, source))) for source in sources]
    return distributed.from_rank([hashlib.sha256(each.encode()).hexdigest() for each in described])


def _describe(engine: Engine, source: Source) -> list[Any]:
    with naming(source):
        selection, batches = spread_rows(source)
        moved = (engine.runtime.transfer(cloned(batch), source.index) for batch in batches)
        return [selection, source.limit, *map(digest, moved)]
