"""Finding out on one batch whether a user's own detectors and combiner can be saved."""

from contextlib import suppress

from lightning_ood import distributed
from lightning_ood.detectors.component import Component
from lightning_ood.rows import Head, Rows
from lightning_ood.suite import storage
from lightning_ood.suite.fitting import Recipe, add_rows, fit_reference
from lightning_ood.suite.own import is_own, restore_modules, without_modules


def require_savable(recipe: Recipe, rows: Rows, head: Head | None) -> None:
    for detector in filter(is_own, recipe.detectors or ()):
        _require(detector, detector)
        for fitted in _fitted(recipe._replace(detectors=[detector]), rows, head)[:1]:
            _require(fitted, detector)
    if is_own(recipe.rule):
        for each in recipe.rule, *_fitted(recipe, rows, head)[-1:]:
            _require(each, recipe.rule)


def _fitted(recipe: Recipe, rows: Rows, head: Head | None) -> list[Component]:
    """The detectors and then the combiner, fitted on these rows. Empty if the fit fails."""
    with suppress(Exception), distributed.alone():  # One batch may be too few rows for a fit.
        fit = fit_reference(add_rows(None, recipe, rows, head), recipe, head)
        return [*fit.detectors.values(), fit.combiner]
    return []


def _require(component: Component, given: Component) -> None:
    for name, value in (state := without_modules(component.state())).items():
        try:
            storage.serialised({name: value})
        except Exception as error:
            raise ValueError(f"`{type(component).__name__}.{name}`: {error}") from error
    restore_modules(component.from_state(state), given)
