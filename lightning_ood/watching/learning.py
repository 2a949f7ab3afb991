"""Learning from a watched step how the engine's own passes should call the model."""

from contextlib import suppress

from lightning_ood.engine.core import Engine
from lightning_ood.model.batches import FORWARD_HINT, cloned, has_forward, usual_forward
from lightning_ood.model.step import Lesson, StepWatch, Way
from lightning_ood.watching.step_check import close

PREPARES = (
    "The step gives the model other inputs than the batch holds, so a fit would not match it. Does "
    f"it normalise, reshape or tokenise the batch first? {FORWARD_HINT}"
)


def learn(engine: Engine, step: StepWatch, last_word: bool = True) -> None:
    """Store the lesson of a finished step in the engine.

    It does not communicate between ranks. Any problem is raised by the next `Engine.probe`.

    Args:
        last_word: False for a training step that an evaluation step will follow. Changed inputs are
            then accepted, since the change may be just augmentation.
    """
    lesson = step.lesson()
    if engine.options.forward is not None:
        lesson = lesson._replace(ways=())
    elif lesson.ways:
        lesson = _through_forward(engine, step, lesson)
    elif step.inputs and not _is_as_usual(engine, step, last_word):
        lesson = lesson._replace(problem=PREPARES)
    if step.inputs or lesson.ways:  # A step that runs no model leaves an earlier lesson standing.
        engine.lessons.step = lesson


def _through_forward(engine: Engine, step: StepWatch, lesson: Lesson) -> Lesson:
    """Prefer the model's own `forward` if it makes the step's call, as users will call that."""
    way = lesson.ways[0]
    usual = _usual_pass(engine, step) if way.module else None
    if usual is not None and usual.has_made(way):
        return lesson._replace(ways=(Way("", None),))
    return lesson


def _is_as_usual(engine: Engine, step: StepWatch, last_word: bool) -> bool:
    """Whether a plain `module(x)` gives the layers the same inputs as the step gave them."""
    if (usual := _usual_pass(engine, step)) is None or not usual.inputs:
        return not last_word
    if step.is_training:  # Dropout and batch statistics leave only the first layer to compare.
        name, place = next(iter(usual.inputs)), 0
    else:
        name, place = next(reversed(usual.inputs)), -1
    ours = usual.inputs[name][place]
    # The step may run the model several times, or once on several copies of the batch.
    theirs = [part for each in step.inputs.get(name, []) for part in each.split(len(ours))]
    if not last_word or any(close(part, ours) for part in theirs):
        return True
    again = _usual_pass(engine, step)  # A model that is random in eval mode agrees with nothing.
    return again is not None and not close(again.inputs[name][place], ours)


def _usual_pass(engine: Engine, step: StepWatch) -> StepWatch | None:
    """Watch a plain `module(x)` on the step's batch. None if there is no `forward` or it fails."""
    model, batch = engine.runtime.model, cloned(step.batch)
    if has_forward(model):
        with suppress(Exception), engine.runtime.undisturbed():
            with StepWatch(model, batch) as usual:
                engine.run(model, usual_forward, batch)
            return usual
    return None
