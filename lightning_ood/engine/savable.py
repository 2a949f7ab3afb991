"""Finding out on one batch whether a user's own detectors and combiner can be saved."""

from contextlib import suppress

from lightning_ood import distributed
from lightning_ood.detectors.component import Component
from lightning_ood.rows import Head, Rows
from lightning_ood.suite import storage
from lightning_ood.suite.fitting import Recipe, add_rows, fit_reference


def require_savable(recipe: Recipe, rows: Rows, head: Head | None) -> None:
    for detector in filter(_is_own, recipe.detectors or ()):
        _require(detector)
        for fitted in _fitted(recipe._replace(detectors=[detector]), rows, head):
            _require(fitted)
    if _is_own(recipe.rule):
        for each in recipe.rule, *_fitted(recipe, rows, head):
            _require(each)


def _is_own(component: Component) -> bool:
    return not type(component).__module__.startswith("lightning_ood.")


def _fitted(recipe: Recipe, rows: Rows, head: Head | None) -> list[Component]:
    with suppress(Exception), distributed.alone():  # One batch may be too few rows for a fit.
        fit = fit_reference(add_rows(None, recipe, rows, head), recipe, head)
        return [*fit.detectors.values(), fit.combiner]
    return []


def _require(component: Component) -> None:
    for name, value in component.state().items():
        try:
            storage.serialised({name: value})
        except Exception as error:
            raise ValueError(f"`{type(component).__name__}.{name}`: {error}") from error
