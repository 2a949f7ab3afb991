"""Log keys in the forms that MLflow and Lightning's own table need.

`test` returns the same keys that every logger gets, so keys are translated only at each receiver.
"""

import hashlib
import re
import shutil
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Trainer
from lightning_utilities.core.imports import RequirementCache

from lightning_ood.checks import is_a
from lightning_ood.private import RESULTS_PRINTER

_MAX_LENGTH = 220  # MLflow takes 250 characters, with the logger's own prefix.
_HEADLINE = re.compile(r"(\w+/id)/flagged|(\w+/[^/]*)/combined/auroc")
_MOST_HEADLINES = 7


def translate_keys(trainer: Trainer, name: str, undo: ExitStack) -> None:
    """Translate the named callback's keys for MLflow and the console, until `undo` closes."""
    for logger in trainer.loggers:
        if is_a(logger, "MLFlowLogger"):
            _Translating.install(logger, "log_metrics", _for_mlflow, name, undo)
    for loop in trainer.validate_loop, trainer.test_loop:
        _Translating.install(loop, RESULTS_PRINTER, _for_console, name, undo)


def as_path(key: str) -> str:
    """A relative path that any file system takes, and that no other key has."""
    parts = [_as_file_name(part) for part in key.split("/")]
    if len("/".join(parts)) > _MAX_LENGTH:
        parts = [parts[0], _marked("_".join(parts[1:-1])[:150], key), parts[-1][:30]]
    return "/".join(parts)


def _as_file_name(part: str) -> str:
    if re.fullmatch(r"[\w. -]*[\w-]", part, re.ASCII):
        return part
    return _marked(re.sub(r"[^\w-]", "_", part.replace("+", "_plus"), flags=re.ASCII), part)


def _marked(stem: str, original: str) -> str:
    """The stem with a digest of the original, so that names with one stem stay distinct."""
    return f"{stem}-{hashlib.sha256(original.encode(errors='replace')).hexdigest()[:6]}"


def _for_mlflow(metrics: Mapping[str, Any], prefixes: tuple[str, ...]) -> dict[str, Any]:
    """Rename our keys for MLflow, which drops most punctuation and stores each key as a path."""
    ours = [key for key in metrics if key.startswith(prefixes)]
    folders = {key[: slash.start()] for key in ours for slash in re.finditer("/", key)}
    renamed = {key: as_path(key) + (".value" if key in folders else "") for key in ours}
    return {renamed.get(key, key): value for key, value in metrics.items()}


def _for_console(results: list[Mapping[str, Any]], prefixes: tuple[str, ...]) -> list[dict]:
    """Keep the user's results and only our headline metrics, as our own table is printed next."""
    room = shutil.get_terminal_size().columns // 2 - 6

    def is_headline(key: str) -> bool:
        """Whether a key is a headline whose dataset name survives Lightning's cutting of keys."""
        found = _HEADLINE.fullmatch(key)
        return found is not None and len(found[1] or found[2]) <= room

    def shown(metrics: Mapping[str, Any]) -> dict[str, Any]:
        ours = [key for key in metrics if key.startswith(prefixes)]
        headlines = list(filter(is_headline, ours))[:_MOST_HEADLINES]
        theirs = {key: value for key, value in metrics.items() if not key.startswith(prefixes)}
        return theirs | {_escaped(key): metrics[key] for key in headlines}

    return list(map(shown, results))


def _escaped(key: str) -> str:
    """Lightning prints with rich where it can, and rich reads square brackets as markup."""
    if not RequirementCache("rich>=10.2.2"):
        return key
    from rich.markup import escape

    return escape(key)


class _Translating:
    """Wraps a method, and translates the keys in its first argument."""

    def __init__(self, method: Callable[..., Any], translate: Callable[..., Any]) -> None:
        self._method, self._translate = method, translate
        self._prefixes: tuple[str, ...] = ()

    def __call__(self, metrics: Any, *args: Any, **kwargs: Any) -> Any:
        return self._method(self._translate(metrics, self._prefixes), *args, **kwargs)

    @classmethod
    def install(
        cls, owner: Any, method: str, translate: Callable[..., Any], name: str, undo: ExitStack
    ) -> None:
        """Wrap `owner`'s method for the named callback's keys. Callbacks share one wrapper."""
        if not isinstance(stand_in := vars(owner).get(method), cls):
            if stand_in is not None:
                undo.callback(setattr, owner, method, stand_in)
            setattr(owner, method, stand_in := cls(getattr(owner, method), translate))
            undo.callback(delattr, owner, method)
        stand_in._prefixes += tuple(f"{name}_{stage}/" for stage in ("train", "val", "test"))
