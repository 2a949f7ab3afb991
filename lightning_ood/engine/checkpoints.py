"""Files of weights: reading any without running its code, and writing a spare one."""

import io
import posixpath
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import count
from typing import Any

import torch
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem
from torch import Tensor

from lightning_ood import distributed
from lightning_ood.engine.setbacks import forgiving
from lightning_ood.private import plain_name
from lightning_ood.suite import storage

SUFFIXES = ".ckpt", ".pt", ".pth"


class _Inert:
    """Stands in for any class or function that a checkpoint names."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def without_objects(path: str, max_download: float = float("inf")) -> Any:
    """A checkpoint whose hyperparameters and other objects are inert stand-ins."""
    files, inner = url_to_fs(path)
    local = isinstance(files, LocalFileSystem)
    if not local and files.size(inner) > max_download:
        raise OSError(f"{path} is too large to fetch.")
    content = None if local else files.cat_file(inner)

    def source() -> Any:
        return inner if content is None else io.BytesIO(content)

    names = torch.serialization.get_unsafe_globals_in_checkpoint(source())
    with torch.serialization.safe_globals([(_Inert, name) for name in names]):
        return torch.load(source(), "cpu", weights_only=True, mmap=local)


def weights_in(content: Mapping[str, Any]) -> dict[str, Tensor]:
    """Of a checkpoint or a bare state dict."""
    values = content.get("state_dict", content).items()
    return {plain_name(name): each for name, each in values if isinstance(each, Tensor)}


def versions_of(stem: str, suffix: str) -> Iterator[str]:
    """A path, and then those to try if it is taken."""
    return (f"{stem}-v{number}{suffix}" if number else stem + suffix for number in count())


def save_spare(folder: str, whole: Callable[[], Any], bare: Callable[[], Any]) -> str | None:
    """The path of a new `trained.ckpt`, or None if none can be written. Every rank must call."""

    def save(content: Callable[[], Any]) -> str:
        path, made, buffer = "", content(), io.BytesIO()
        with distributed.together():
            if distributed.rank() == 0:
                files, paths = url_to_fs(folder)[0], versions_of(stem, ".ckpt")
                path = next(each for each in paths if not files.exists(each))
                torch.save(made, buffer)
                storage.write_bytes(path, buffer.getvalue())
        return distributed.from_rank(path)

    stem = posixpath.join(folder, "trained")
    with suppress(Exception):  # With checkpointing off, the Trainer's state may not pickle.
        return save(whole)
    with forgiving("A spare copy of the trained weights"):
        return save(bare)
    return None
