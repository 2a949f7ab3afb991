"""Where fits are kept: in files beside the checkpoints, found again by their weights."""

import posixpath
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from fsspec.core import url_to_fs

from lightning_ood import storage
from lightning_ood.model.fingerprint import short_name
from lightning_ood.suite import DetectorSuite


def normalised(path: str) -> str:
    """The one spelling of a local or remote path."""
    files, inner = url_to_fs(path)
    return files.unstrip_protocol(inner) if "://" in path else inner


def folder_of(path: str) -> str:
    return posixpath.dirname(normalised(path))


def default_folder(trainer: Any) -> str:
    """Where the checkpoints go or, without any, the logs. Every rank must ask."""
    folders = [getattr(callback, "dirpath", None) for callback in trainer.checkpoint_callbacks]
    logs = trainer.log_dir or trainer.default_root_dir
    return str(next(filter(None, folders), logs))


def beside(checkpoint: str, name: str) -> str:
    return f"{checkpoint.removesuffix('.ckpt')}.{name}.safetensors"


def saved_fits(folders: Iterable[str], name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """The path and header of each of a callback's files: those from training, then the newest."""
    for folder in dict.fromkeys(folders):
        files, inner = url_to_fs(folder)
        found = []
        for path in files.ls(inner, detail=False) if files.isdir(inner) else []:
            stem = posixpath.basename(path).removesuffix(".safetensors")
            if path.endswith(".safetensors") and name in (
                stem.rpartition(".")[2],
                stem.partition("-")[0],
            ):
                path = posixpath.join(folder, posixpath.basename(path))
                found.append((path, storage.read(path, tensors=False)))
        fits = [(path, header) for path, header in found if header["provenance"]]
        yield from sorted(fits, key=lambda fit: _precedence(fit[1]["provenance"]), reverse=True)


def _precedence(provenance: dict[str, Any]) -> tuple[bool, float]:
    return provenance["trained"], provenance["time"]


def save_current(suite: DetectorSuite, folder: str, name: str) -> str:
    """Save as `<name>.safetensors`, without losing a fit that an earlier checkpoint needs."""

    def aside(provenance: dict[str, Any]) -> str:
        return posixpath.join(folder, f"{name}-{short_name(provenance['weights'])}.safetensors")

    path = posixpath.join(folder, f"{name}.safetensors")
    earlier = {}
    with suppress(FileNotFoundError, ValueError):
        earlier = storage.read(path, tensors=False)["provenance"]
    if earlier.get("trained") and not suite.provenance["trained"]:
        path = aside(suite.provenance)
    elif earlier.get("trained") and earlier["weights"] != suite.provenance["weights"]:
        storage.copy(path, aside(earlier))
    suite.save(path)
    return path
