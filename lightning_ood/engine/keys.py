"""Log keys in the forms that particular readers need."""

import hashlib
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any

_MAX_LENGTH = 220  # MLflow takes 250 characters, with the logger's own prefix.


def require_loggable(names: Iterable[object]) -> None:
    if reserved := [name for name in names if "/dataloader_idx_" in f"/{name}"]:
        raise ValueError(f"Lightning reserves `dataloader_idx_` in keys. Rename {reserved[0]!r}.")


def for_mlflow(metrics: Mapping[str, Any], prefixes: tuple[str, ...]) -> dict[str, Any]:
    """MLflow drops most characters, and its file store makes each key a path."""
    ours = [key for key in metrics if key.startswith(prefixes)]
    folders = {key[: slash.start()] for key in ours for slash in re.finditer("/", key)}
    renamed = {}
    for key in ours:
        parts = [_as_file_name(part) for part in key.split("/")]
        if len("/".join(parts)) > _MAX_LENGTH:
            parts = [parts[0], _marked("_".join(parts[1:-1])[:150], key), parts[-1][:30]]
        renamed[key] = "/".join(parts) + (".value" if key in folders else "")
    return {renamed.get(key, key): value for key, value in metrics.items()}


def _as_file_name(part: str) -> str:
    if re.fullmatch(r"[\w. -]*[\w-]", part, re.ASCII):
        return part
    return _marked(re.sub(r"[^\w-]", "_", part.replace("+", "_plus"), flags=re.ASCII), part)


def _marked(stem: str, original: str) -> str:
    """The digest keeps apart the names that have one stem."""
    return f"{stem}-{hashlib.sha256(original.encode(errors='replace')).hexdigest()[:6]}"


def for_rich(results: list[Mapping[str, Any]], prefixes: tuple[str, ...]) -> list[dict[str, Any]]:
    """Its tables read square brackets as markup."""
    from rich.markup import escape

    return [
        {escape(key) if key.startswith(prefixes) else key: value for key, value in each.items()}
        for each in results
    ]


class Translating:
    """Stands in for a method, and translates the keys in its first argument."""

    def __init__(self, method: Callable[..., Any], translate: Callable[..., Any]) -> None:
        self._method, self._translate = method, translate
        self._prefixes: tuple[str, ...] = ()

    def __call__(self, metrics: Any, *args: Any, **kwargs: Any) -> Any:
        return self._method(self._translate(metrics, self._prefixes), *args, **kwargs)

    @classmethod
    def install(
        cls, owner: Any, method: str, translate: Callable[..., Any], name: str, undo: ExitStack
    ) -> None:
        """For the keys of the callback of this name. Several callbacks share one stand-in."""
        if not isinstance(stand_in := vars(owner).get(method), cls):
            if stand_in is not None:
                undo.callback(setattr, owner, method, stand_in)
            setattr(owner, method, stand_in := cls(getattr(owner, method), translate))
            undo.callback(delattr, owner, method)
        stand_in._prefixes += tuple(f"{name}_{stage}/" for stage in ("train", "val", "test"))
