"""Where fits are kept: in files beside the checkpoints, found again by their weights.

A file that the callback wrote says so in its metadata, under `kept`. No other is ever changed.
"""

import json
import posixpath
import re
import uuid
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from fsspec.core import url_to_fs
from torch import nn

from lightning_ood.fits import checkpoints
from lightning_ood.model.weights import are_among, differences, fingerprint, short_name
from lightning_ood.setbacks import forgiving
from lightning_ood.suite import DetectorSuite, storage
from lightning_ood.suite.schema import Provenance, SavedSuite
from lightning_ood.suite.suite import as_tree

_SUFFIX = ".safetensors"
_MAX_DOWNLOAD = 2**28


class _Kept(NamedTuple):
    """What the callback recorded about a file that it wrote."""

    made: Provenance
    folders: list[str]
    """Where checkpoints with the fit's weights may be, apart from the file's own folder."""
    pinned: bool
    """Whether such a checkpoint may also be somewhere unknown, so the file is never removed."""


def normalised(path: str) -> str:
    """The canonical spelling of a local or remote path."""
    files, inner = url_to_fs(path)
    return files.unstrip_protocol(inner) if "://" in path else inner


def folder_of(path: str) -> str:
    return posixpath.dirname(normalised(path))


def remove(path: str) -> None:
    """Delete a file or a sharded checkpoint's folder, if the file system allows."""
    files, inner = url_to_fs(path)
    with suppress(OSError, NotImplementedError):
        if files.isdir(inner):
            files.rm(inner, recursive=True)
        else:
            files.rm_file(inner)


def require_writable(folder: str, name: str) -> None:
    probe = posixpath.join(folder, f"{name}{_SUFFIX}.{uuid.uuid4().hex}.tmp")
    try:
        storage.write_bytes(probe, b"")
    except OSError as error:
        error.add_note(f"OODCallback cannot save its fit in {folder}. Pass another `dirpath=`.")
        raise
    remove(probe)


def saved_fits(folders: Iterable[str], name: str) -> Iterator[tuple[str, SavedSuite]]:
    """Path and header of each undamaged fit, by folder: those from training first, then newest."""
    for folder in dict.fromkeys(folders):
        fits = []
        with forgiving(f"The folder {folder}"):
            for path in filter(storage.metadata_of, _listed(folder, _names(name))):
                with forgiving("A saved fit"):
                    storage.read(path)  # Only a full read detects damage.
                    if (header := storage.read(path, tensors=False))["provenance"]:
                        fits.append((path, header))
        yield from sorted(fits, key=lambda fit: _precedence(fit[1]["provenance"]), reverse=True)


def _precedence(provenance: Provenance) -> tuple[bool, float]:
    return provenance["trained"], provenance["time"]


def save(
    suite: DetectorSuite, folder: str, name: str, checkpoint: str | None, others: list[str]
) -> str:
    """Save as `<name>.safetensors`, or beside `checkpoint`, and return the path.

    A fit for other weights at that path is moved aside. A file that may not be replaced stays, and
    the new fit gets another name. `others` are further folders with checkpoints.
    """
    assert suite.provenance is not None
    path = posixpath.join(folder, name + _SUFFIX)
    if checkpoint is not None:
        folder, others = folder_of(checkpoint), []
        path = f"{checkpoint.removesuffix('.ckpt')}.{name}{_SUFFIX}"
    kept, earlier = _Kept(suite.provenance, [*map(normalised, others)], False), _kept(path)
    if not _may_take(path, kept):
        taken, path = path, _aside(folder, name, kept)
        if earlier is None:
            warnings.warn(f"{taken} is not this callback's, so its fit is {path}.", stacklevel=2)
    elif earlier and earlier.made["weights"] != kept.made["weights"]:
        with suppress(ValueError):  # Drop a damaged file. `tidy` decides on the others later.
            _write(_aside(folder, name, earlier), storage.read(path), earlier)
    _write(path, as_tree(suite), kept)
    return path


def pin(folder: str, name: str, model: nn.Module) -> None:
    """Mark the current fit's file as never to be removed, if it is for the model's weights."""
    path = posixpath.join(folder, name + _SUFFIX)
    with suppress(OSError, ValueError, ImportError):
        kept = _kept(path)
        if kept and not kept.pinned and not differences(kept.made["weights"], fingerprint(model)):
            _write(path, storage.read(path), kept._replace(pinned=True))


def tidy(folders: Iterable[str], name: str, in_use: DetectorSuite | None) -> None:
    """Remove our temporary files, and our superseded fits whose weights are in no checkpoint."""
    present = in_use.provenance["weights"] if in_use and in_use.provenance else None
    for folder in dict.fromkeys(map(normalised, folders)):
        storage.remove_drafts(folder, _names(name))
        for path in _listed(folder, _names(name)):
            kept = None if posixpath.basename(path) == name + _SUFFIX else _kept(path)
            superseded = kept and not kept.pinned and kept.made["weights"] != present
            if kept and superseded and not _is_needed(kept, path, name):
                remove(path)


def _is_needed(kept: _Kept, path: str, name: str) -> bool:
    """Whether some checkpoint still has this fit's weights. If unsure, say yes."""
    pattern = rf".*({'|'.join(map(re.escape, checkpoints.SUFFIXES))})"
    try:
        folders = dict.fromkeys([folder_of(path), *kept.folders])
        found = [each for folder in folders for each in _listed(folder, pattern)]
        own = path.removesuffix(f".{name}{_SUFFIX}") + ".ckpt"
        for each in sorted(found, key=own.__ne__):
            if are_among(kept.made["weights"], checkpoints.weights_at(each, _MAX_DOWNLOAD)):
                return True
    except Exception:
        return True
    return False


def _names(name: str) -> str:
    return rf"({name}|{name}-.*|.*\.{name})\{_SUFFIX}"


def _listed(folder: str, pattern: str) -> list[str]:
    files, inner = url_to_fs(folder)
    names = map(posixpath.basename, files.ls(inner, detail=False) if files.isdir(inner) else [])
    return [posixpath.join(folder, name) for name in names if re.fullmatch(pattern, name)]


def _kept(path: str) -> _Kept | None:
    """The file's record, or None unless the callback wrote the file under this name."""
    with suppress(OSError, ValueError, KeyError):
        metadata, made = storage.metadata_of(path), storage.read(path, tensors=False)["provenance"]
        if made and metadata["version"] == "1":  # Version 1 did not record checkpoint folders.
            return _Kept(made, [], pinned=True)
        note = json.loads(metadata["kept"])
        if note["as"] == posixpath.basename(path):
            return _Kept(made, note["folders"], note["pinned"])
    return None


def _may_take(path: str, new: _Kept) -> bool:
    """Whether `path` is free or ours. Only a fit from training may replace one from training."""
    if (earlier := _kept(path)) is not None:
        return new.made["trained"] or not earlier.made["trained"]
    files, inner = url_to_fs(path)
    return not files.exists(inner)


def _aside(folder: str, name: str, kept: _Kept) -> str:
    stem = posixpath.join(folder, f"{name}-{short_name(kept.made['weights'])}")
    return next(path for path in checkpoints.versions_of(stem, _SUFFIX) if _may_take(path, kept))


def _write(path: str, tree: Any, kept: _Kept) -> None:
    folders, pinned = kept.folders, kept.pinned
    if (earlier := _kept(path)) and earlier.made["weights"] == kept.made["weights"]:
        folders, pinned = sorted({*folders, *earlier.folders}), pinned or earlier.pinned
    note = {"as": posixpath.basename(path), "folders": folders, "pinned": pinned}
    storage.write(path, tree, kept=json.dumps(note))
