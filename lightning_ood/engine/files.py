"""Where fits are kept: in files beside the checkpoints, found again by their weights."""

import posixpath
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

from fsspec.core import url_to_fs

from lightning_ood.model.weights import short_name
from lightning_ood.suite import DetectorSuite, storage
from lightning_ood.suite.schema import Provenance, SavedSuite


def normalised(path: str) -> str:
    """The one spelling of a local or remote path."""
    files, inner = url_to_fs(path)
    return files.unstrip_protocol(inner) if "://" in path else inner


def folder_of(path: str) -> str:
    return posixpath.dirname(normalised(path))


def beside(checkpoint: str, name: str) -> str:
    return f"{checkpoint.removesuffix('.ckpt')}.{name}.safetensors"


def saved_fits(folders: Iterable[str], name: str) -> Iterator[tuple[str, SavedSuite]]:
    """The path and header of each of a callback's files: those from training, then the newest."""
    for folder in dict.fromkeys(folders):
        files, inner = url_to_fs(folder)
        listed = files.ls(inner, detail=False) if files.isdir(inner) else []
        ours = re.compile(rf"({name}|{name}-.*|.*\.{name})\.safetensors").fullmatch
        paths = [posixpath.join(folder, n) for n in map(posixpath.basename, listed) if ours(n)]
        headers = {path: storage.read(path, tensors=False) for path in paths}
        fits = [(path, header) for path, header in headers.items() if header["provenance"]]
        yield from sorted(fits, key=lambda fit: _precedence(fit[1]["provenance"]), reverse=True)


def _precedence(provenance: Provenance) -> tuple[bool, float]:
    return provenance["trained"], provenance["time"]


def save_current(suite: DetectorSuite, folder: str, name: str) -> None:
    """Save as `<name>.safetensors`, without losing a fit that an earlier checkpoint needs."""

    def aside(provenance: Provenance) -> str:
        return posixpath.join(folder, f"{name}-{short_name(provenance['weights'])}.safetensors")

    path, earlier = posixpath.join(folder, f"{name}.safetensors"), None
    with suppress(FileNotFoundError, ValueError):
        earlier = storage.read(path, tensors=False)["provenance"]
    if earlier and earlier["trained"] and suite.provenance:
        if not suite.provenance["trained"]:
            path = aside(suite.provenance)
        elif earlier["weights"] != suite.provenance["weights"]:
            storage.copy(path, aside(earlier))
    suite.save(path)
