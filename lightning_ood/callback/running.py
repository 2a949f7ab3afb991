"""Forward passes of our own, which leave training as they found it."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch.utilities.seed import isolate_rng
from lightning_utilities import apply_to_collection
from torch import Tensor
from tqdm.auto import tqdm

from lightning_ood.callback.settings import Settings
from lightning_ood.callback.sharding import interleaved, peek, rows_in, share_of
from lightning_ood.callback.sources import Source, overrides
from lightning_ood.checks import working_device
from lightning_ood.model.batches import usual_forward
from lightning_ood.model.hooks import evaluating, uncompiled
from lightning_ood.model.reader import Reader
from lightning_ood.rows import Rows
from lightning_ood.statistics import ranks

_CHECK_IN_SECONDS = 2.0


def is_a(value: object, *class_names: str) -> bool:
    """`isinstance` by name, for classes that each Lightning package has its own copy of."""
    return any(kind.__name__ in class_names for kind in type(value).__mro__)


def boards(trainer: Any) -> list[Any]:
    return [logger for logger in trainer.loggers if is_a(logger, "TensorBoardLogger")]


def cloned(batch: Any) -> Any:
    return apply_to_collection(batch, Tensor, Tensor.clone, allow_frozen=True)


class Runner:
    """Runs the model as the Trainer would in validation. Its passes need every rank."""

    def __init__(self, trainer: Any, settings: Settings) -> None:
        self.trainer, self.module, self.settings = trainer, trainer.lightning_module, settings
        self.device = working_device(trainer.strategy.root_device)

    @contextmanager
    def undisturbing(self) -> Iterator[None]:
        """Evaluate, then restore the random state, each submodule's mode and the buffers."""
        state, stage = self.trainer.state, self.trainer.state.stage
        if self.trainer.training:  # Transfer hooks may augment while this is true.
            self.trainer.validating = True
        try:
            with (
                isolate_rng(),
                torch.inference_mode(False),
                torch.no_grad(),
                uncompiled,
                evaluating(self.module),
                self.keeping_buffers(),
            ):
                yield
        finally:
            state.stage = stage

    @contextmanager
    def keeping_buffers(self) -> Iterator[None]:
        before = {name: buffer.clone() for name, buffer in self.module.named_buffers()}
        try:
            yield
        finally:
            self._set_buffers(before)

    def share_buffers(self) -> None:
        """Take rank 0's, which checkpoints hold. BatchNorm's differ between ranks in training."""
        if ranks.world_size() > 1:
            own = {name: buffer.cpu() for name, buffer in self.module.named_buffers()}
            self._set_buffers(ranks.from_rank(own))

    def _set_buffers(self, values: dict[str, Tensor]) -> None:
        """Whether or not they differ, as asking would stall a GPU. Autograd does not notice."""
        for name, buffer in self.module.named_buffers():
            writable = buffer.layout == torch.strided and 0 not in buffer.stride()
            if writable and name in values and values[name].shape == buffer.shape:
                with torch.inference_mode(buffer.is_inference()):
                    buffer.data.copy_(values[name])

    def transfer(self, batch: Any, index: int = 0) -> Any:
        trainer, hook = self.trainer, "on_before_batch_transfer"
        owner = trainer.datamodule if overrides(trainer.datamodule, hook) else self.module
        batch = getattr(owner, hook)(trainer.precision_plugin.convert_input(batch), index)
        return trainer.strategy.batch_to_device(batch, dataloader_idx=index)

    def forward(self, batch: Any) -> Any:
        with self.trainer.precision_plugin.forward_context():
            return (self.settings.forward or usual_forward)(self.module, batch)

    def read(self, reader: Reader, batch: Any) -> Rows:
        """The model gets a copy, as it may change its input in place or pop the labels."""
        return reader.run(lambda: self.forward(cloned(batch)), batch)[1]

    def first_batch(self, source: Source) -> Any:
        with naming(source):
            batch = peek(source)
            return None if batch is None else self.transfer(cloned(batch), source.index)

    def run(
        self, source: Source, reader: Reader, consume: Callable[[Rows, Any, Tensor], None]
    ) -> None:
        """Pass this rank's share of the rows, with their ids, and their batch to `consume`."""
        share, length = share_of(source, self.settings.max_stream_rows)
        bar = self.trainer.progress_bar_callback
        shown = bar is not None and bar.is_enabled and self.trainer.is_global_zero
        stored = isinstance(source.loader, list | tuple)  # Its batches outlive this pass.

        def work() -> Iterator[None]:
            done = 0
            with naming(source):
                for batch, ids in tqdm(
                    share, f"OOD: {source.name}", length, leave=False, disable=not shown
                ):
                    expected = rows_in(batch)
                    batch = self.transfer(cloned(batch) if stored else batch, source.index)
                    rows = self.read(reader, batch)
                    if len(rows) != expected:
                        ids = interleaved(done, len(rows))
                    done += len(rows)
                    consume(rows, batch, ids)
                    yield

        _in_step(work())


@contextmanager
def naming(source: Source) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(
            f"OODCallback was running the model on {source.name!r}. If it called the model or read "
            "the batch wrongly, pass `forward=` or `get_labels=`."
        )
        raise


def _in_step(work: Iterator[None]) -> None:
    """Do the work, and meet the other ranks every few seconds so that any error ends them all."""
    finished = False
    while True:
        deadline = time.monotonic() + _CHECK_IN_SECONDS
        with ranks.together():
            finished = finished or not any(time.monotonic() > deadline for _ in work)
        if all(ranks.gathered(finished)):
            return
