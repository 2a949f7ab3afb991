"""Keeping ranks in step where a forward pass, or a look at a weight, needs all of them.

Code may run the model on some ranks only, or more often on some than on others. Before each such
job, and before each exchange (a collective call), all ranks vote. An idle rank repeats another's
job and discards the result, so all reach the exchange after the same number of passes.
"""

import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_ood import distributed
from lightning_ood.detectors import Detector
from lightning_ood.model.batches import tensors_in
from lightning_ood.model.shards import Shards
from lightning_ood.private import is_dtensor
from lightning_ood.rows import Rows
from lightning_ood.statistics.base import moved

_OTHER_BATCHES = (
    "Ranks that are tensor-parallel got different batches. Give them the same rows, and seed any "
    "generator of the dataset's own by the data-parallel rank."
)
_OTHER_MODULES = (
    "The ranks ran different sharded modules in one forward pass. Shard only modules that every "
    "batch goes through."
)
_SPLIT = (
    "A layer that the suite reads is split between tensor-parallel ranks, in a way that cannot be "
    "put together. Name modules whose outputs are whole, or DTensors, with `views=` and `layer=`."
)
_STRAY = (
    "A sharded model ran outside a forward pass of the callback's or the guard's, as in "
    "`extra_scores` or a transfer hook, where the ranks cannot be kept in step. Use `forward=`, or "
    "fit on the unsharded model."
)
_GRADIENTS = (
    "A detector needs gradients, and a backward pass through a sharded model would disturb its "
    "training. Leave that detector out, or fit it on the unsharded model."
)
_END = -1


class _Wish(IntEnum):
    """What a rank wants to do next. The lowest value among the ranks is served first."""

    WEIGHT = 0
    CHECK = 1
    PASS = 2
    EXCHANGE = 3
    LEAVE = 4


class _Vote(NamedTuple):
    wish: float
    subject: float
    """The index of the weight, or of the module that a pass has reached."""
    failed: float
    mark: float
    """A checksum of the values that tensor-parallel ranks must have in common."""
    share: float
    """The data-parallel rank."""


class Lockstep:
    """Runs the votes that keep one sharded model's ranks in step.

    Args:
        repeat: Runs the pass that another rank has described.
    """

    def __init__(self, shards: Shards, repeat: Callable[[Any], Any]) -> None:
        self.shards, self._repeat = shards, repeat
        self._breakdown: Exception | None = None
        self._is_in_pass = False

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Hold the ranks in lockstep for a block. An error on one rank is raised on all."""
        failure = None
        with ExitStack() as held:
            held.enter_context(distributed.setting(distributed.lockstep, self))
            for place, module in enumerate(self.shards.exchanging):
                gate = partial(self._enter, place)
                held.enter_context(module.register_forward_pre_hook(gate, prepend=True))
            try:
                with (
                    distributed.among(self.shards.group),
                    distributed.alone(self.shards.is_one_replica),
                ):
                    yield
            except Exception as error:
                failure = error
            votes = self._await(_Wish.LEAVE, failed=failure is not None)
            if any(vote.failed for vote in votes):
                raise distributed.shared_error(failure) or distributed.AbandonedError()

    def wait(self, failed: bool = False) -> None:
        """Help with other ranks' jobs until all ranks have come to an exchange."""
        self._await(_Wish.EXCHANGE, failed=failed)

    def whole(self, module: nn.Module, name: str) -> Tensor:
        """A module's own parameter or buffer, gathered from all its shards."""
        if (place := self.shards.place_of(module, name)) is None:
            return getattr(module, name)
        self._await(_Wish.WEIGHT, place)
        return self.shards.gathered(place)

    def require_whole(self, values: Any) -> None:
        """Raise if `values` differ between tensor-parallel ranks, as then each has only a part."""
        if self.shards.is_tensor_parallel:
            votes = self._await(_Wish.CHECK, mark=_mark(values))
            if _differ([vote for vote in votes if vote.wish == _Wish.CHECK]):
                raise ValueError(_SPLIT)

    def run(self, forward: Callable[[], Any], description: Any) -> Any:
        """Run one forward pass. If it fails on any rank, it fails on all that asked for one."""
        if torch.is_grad_enabled():
            raise ValueError(_GRADIENTS)
        mark = _mark(description) if self.shards.is_tensor_parallel else 0.0
        if _differ(votes := self._await(_Wish.PASS, mark=mark)):
            raise ValueError(_OTHER_BATCHES)
        self._lend(votes, description)
        return self._gated(forward)

    def _await(
        self, wish: _Wish, subject: int = 0, failed: bool = False, mark: float = 0.0
    ) -> list[_Vote]:
        """Help with other ranks' jobs until it is this wish's turn."""
        while True:
            votes = self._vote(wish, subject, failed, mark)
            first = min(votes)
            is_ours = (first.wish, first.subject) == (wish, subject)
            if first.wish < _Wish.EXCHANGE:
                in_vain = any(vote.failed for vote in votes)
            else:
                in_vain = any(vote.wish != first.wish for vote in votes)
            if is_ours and in_vain:
                raise distributed.AbandonedError
            if is_ours:
                return votes
            if not in_vain and first.wish == _Wish.WEIGHT:
                self.shards.gathered(int(first.subject))
            elif not in_vain and first.wish == _Wish.PASS and not _differ(votes):
                with suppress(Exception):  # The ranks that asked for the pass raise the error.
                    self._gated(partial(self._repeat, self._lend(votes, None)))

    def _vote(self, wish: int, subject: int, failed: bool, mark: float = 0.0) -> list[_Vote]:
        return [
            _Vote(*row) for row in distributed.poll(wish, subject, failed, mark, self.shards.share)
        ]

    def _lend(self, votes: list[_Vote], description: Any) -> Any:
        """If some rank has no pass to run, broadcast the first asking rank's `description`."""
        asks = [vote.wish == _Wish.PASS for vote in votes]
        if all(asks):
            return None
        message: bytes | Exception | None = None
        with distributed.everyone():
            if distributed.rank() == asks.index(True):
                try:
                    message = pickle.dumps(moved(description, "cpu"))
                except Exception as error:
                    message = ValueError(f"A batch must be picklable, to go to idle ranks: {error}")
            message = distributed.from_rank(message, asks.index(True))
        if not isinstance(message, bytes):
            raise message or AssertionError
        return pickle.loads(message)

    def _gated(self, forward: Callable[[], Any]) -> Any:
        self._breakdown, self._is_in_pass = None, True
        try:
            with self.shards.resharding():
                try:
                    output = forward()
                except Exception as error:
                    self._gate(_END, error)
                    raise
                self._gate(_END)
                return output
        finally:
            self._is_in_pass = False

    def _enter(self, place: int, module: nn.Module, _: tuple) -> None:
        """Vote before each module that runs a collective, so that no rank hangs in it alone."""
        if not self._is_in_pass:
            raise ValueError(_STRAY)
        self._gate(place)
        self.shards.prepare(module)

    def _gate(self, place: int, failure: Exception | None = None) -> None:
        if self._breakdown is None:
            votes = self._vote(_Wish.PASS, place, failure is not None)
            if any(vote.failed or vote.subject != place for vote in votes):
                self._breakdown = distributed.shared_error(failure) or ValueError(_OTHER_MODULES)
        if self._breakdown is not None:
            raise self._breakdown


def require_shardable(shards: Shards | None, detectors: Iterable[Detector], draws: int = 0) -> None:
    needs = {need for detector in detectors for need in detector.needs}
    if shards and "gradients" in needs:
        raise ValueError(_GRADIENTS)
    if shards and shards.is_tensor_parallel and (draws or "maps" in needs):
        raise ValueError(
            "Under tensor parallelism a rank has only its part of a layer, so neither `mc_dropout` "
            "nor a detector that needs whole maps can work. Shard with FSDP alone."
        )


def require_whole(rows: Rows) -> None:
    if (lockstep := distributed.lockstep.get()) is not None:
        lockstep.require_whole(rows.columns)


def _differ(votes: list[_Vote]) -> bool:
    """Whether any ranks with the same data-parallel rank differ in their wish or checksum."""
    firsts = {vote.share: vote for vote in votes}
    pairs = ((vote, firsts[vote.share]) for vote in votes)
    return any(a.wish != b.wish or abs(a.mark - b.mark) > 1e-4 for a, b in pairs)


def _mark(value: Any) -> float:
    """A checksum of the tensors in `value`, which moves about as much as their relative change."""
    total = 0.0
    for tensor in tensors_in(value).values():
        if not is_dtensor(tensor) and not tensor.is_nested:
            values = tensor.to_dense().flatten().float().nan_to_num(0, 0, 0)
            weights = torch.arange(len(values), device=values.device).remainder(8191).square().sin()
            total += float(((values * weights).sum() / values.norm()).nan_to_num(0, 0, 0))
    return total
