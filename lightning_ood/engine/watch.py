"""Taking rows from the user's own forward pass, after checking that it is the same as ours."""

from typing import Any

from lightning_ood.engine.passes import Engine
from lightning_ood.model.batches import FORWARD_HINT, cloned, takes_input
from lightning_ood.model.hooks import Recording
from lightning_ood.model.reader import Reader
from lightning_ood.rows import Rows


class Watcher:
    """Follows the steps over one loader.

    A step that runs the model more than once, or not at all, or as compiled code, gives no usable
    recording. Then the rows come from a forward pass of our own.
    """

    def __init__(self, engine: Engine, reader: Reader) -> None:
        self.engine, self.reader = engine, reader
        self._trusted: bool | None = False if reader.layout.mc_dropout else None
        self._hooks: list[Recording] = []
        self._rows: Rows | None = None

    def start(self, batch: Any) -> None:
        self._rows = None
        self.batch = cloned(batch)  # The step may change it in place, or pop its labels.
        if self._trusted is not False:
            self._hooks = [self.reader.recording(batch)]
            if self._trusted is None:
                self._hooks.append(self._entries())
            for recording in self._hooks:
                recording.__enter__()

    def stop(self) -> None:
        while self._hooks:
            self._hooks.pop().__exit__()

    def rows(self) -> Rows:
        """Of the present batch, once the step has run the model."""
        if self._rows is None:
            recordings = list(self._hooks)
            self.stop()
            seen = self.reader.rows(recordings[0]) if recordings else None
            if self._trusted is None:
                given_as_is = any(calls == [True] for calls in recordings[1].kept.values())
                # A step that goes round a view's module must still agree on the features.
                partly = seen or self.reader.rows(recordings[0], views=False)
                agrees = partly is not None and (given_as_is or self._agrees(partly))
                self._trusted = agrees and seen is not None
            self._rows = self._rows or (seen if self._trusted and seen else self._own())
        return self._rows

    def _entries(self) -> Recording:
        """Notes whether the step hands the batch's input over where and as our passes do."""

        def is_input(args: tuple, kwargs: dict[str, Any], _: None) -> bool:
            return takes_input(self.batch, args, kwargs)

        wrapped = self.engine.runtime.steps_call_the_model
        names = [name for name in self.reader.layout.entries if name or not wrapped]
        return Recording({name: (self.reader.modules[name], is_input) for name in names}, names)

    def _own(self) -> Rows:
        with self.engine.runtime.undisturbed():
            return self.engine.read(self.reader, self.batch)

    def _agrees(self, seen: Rows) -> bool:
        own = self._rows = self._own()
        if _close(seen, own):
            return True
        comparable = len(seen) == len(own) and self.engine.options.forward is None
        if comparable and self._repeats():
            raise ValueError(
                "The step gives the model other inputs than `module(x)` does, so a fit would not "
                f"match it. Does it normalise or reshape the batch first? {FORWARD_HINT}"
            )
        return False

    def _repeats(self) -> bool:
        """False for a model that is random even in eval mode, whose passes never agree."""
        with self.engine.runtime.undisturbed():
            return _close(*(self.engine.read(self.reader, self.batch) for _ in range(2)))


def _close(first: Rows, second: Rows) -> bool:
    ours, theirs = first.first_column, second.first_column
    return ours.shape == theirs.shape and not (ours - theirs).norm() > 0.02 * theirs.norm()
