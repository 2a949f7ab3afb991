"""Files of weights: reading any without running its code, and writing a spare one."""

import io
import pickle
import posixpath
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import count
from typing import Any

import torch
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem
from torch import Tensor

from lightning_ood import distributed
from lightning_ood.private import LOADS_SAFELY, plain_name, takes
from lightning_ood.setbacks import forgiving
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
    """The weights in a loaded checkpoint or a bare state dict."""
    values = content.get("state_dict", content).items()
    return {plain_name(name): each for name, each in values if isinstance(each, Tensor)}


def weights_through(plugin: Any, path: str, is_own: bool) -> Mapping[str, Tensor]:
    """Load weights by Lightning's `CheckpointIO`. Only this run's files may unpickle objects."""
    load = plugin.load_checkpoint
    with suppress(pickle.UnpicklingError):
        if takes(load, "weights_only") and (is_own or LOADS_SAFELY):
            return weights_in(load(path, weights_only=not is_own))
        if is_own:  # Before Lightning 2.6, a plugin builds whatever a file names.
            return weights_in(load(path))
    return weights_at(path, is_own=is_own)


def weights_at(
    path: str, max_download: float = float("inf"), is_own: bool = False
) -> Mapping[str, Tensor]:
    """The weights in a checkpoint file or a sharded folder. Local files are read lazily."""
    if not (is_own or LOADS_SAFELY):
        raise RuntimeError(
            "Reading another run's checkpoint needs torch 2.10 or later, as a crafted file can "
            "attack an earlier one."
        )
    files, inner = url_to_fs(path)
    if not files.isdir(inner):
        return weights_in(without_objects(path, max_download))
    if files.exists(posixpath.join(inner, ".metadata")):
        return _Distributed(path)
    deepspeeds = posixpath.join(path, "checkpoint", "mp_rank_00_model_states.pt")
    return weights_in(without_objects(deepspeeds, max_download)["module"])


class _MetadataUnpickler(pickle.Unpickler):
    """Builds only what describes tensors."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch.serialization", "_get_layout"):
            return super().find_class(module, name)
        if module in ("torch", "torch.distributed.checkpoint.metadata") or (
            (module, name) == ("torch.distributed.checkpoint.filesystem", "_StorageInfo")
        ):
            found = vars(sys.modules[module]).get(name)
            is_own = isinstance(found, type) and found.__module__ == module != "torch"
            if is_own or found is torch.Size or isinstance(found, torch.dtype):
                return found
        return _Inert


class _OnDemand(Mapping[str, Tensor]):
    """Weights whose names are known without fetching any of them."""

    _names: Mapping[str, Any]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class _Distributed(_OnDemand):
    """The weights in a folder of `torch.distributed.checkpoint`."""

    def __init__(self, folder: str) -> None:
        from torch.distributed.checkpoint import FileSystemReader

        with open(posixpath.join(folder, ".metadata"), "rb") as file:
            self._metadata = _MetadataUnpickler(file).load()
        self._reader = FileSystemReader(folder)
        self._reader.set_up_storage_reader(self._metadata, True)
        self._names = {
            plain_name(key.partition(".")[2]): key
            for key, entry in self._metadata.state_dict_metadata.items()
            if key.partition(".")[0] in ("state_dict", "model") and hasattr(entry, "size")
        }

    def __getitem__(self, name: str) -> Tensor:
        from torch.distributed.checkpoint import DefaultLoadPlanner

        entry = self._metadata.state_dict_metadata[key := self._names[name]]
        wanted = {key: torch.empty(entry.size, dtype=entry.properties.dtype)}
        # torch's `load` would unpickle the metadata itself, and before 2.7 wait for other ranks.
        planner = DefaultLoadPlanner()
        planner.set_up_planner(wanted, self._metadata, True)
        self._reader.read_data(planner.create_local_plan(), planner).wait()
        return wanted[key]


class FromFirstRank(_OnDemand):
    """Weights that only rank 0 has, sent one at a time. All ranks must ask for the same ones."""

    def __init__(self, weights: Mapping[str, Tensor] | None) -> None:
        self._weights, self._names = weights, distributed.from_rank(dict.fromkeys(weights or ()))

    def __getitem__(self, name: str) -> Tensor:
        with distributed.together():
            tensor = None if self._weights is None else self._weights[name]
        return distributed.tensor_from_first(tensor)


def versions_of(stem: str, suffix: str) -> Iterator[str]:
    """A path, and then its `-v1`, `-v2` and so on, to try if it is taken."""
    return (f"{stem}-v{number}{suffix}" if number else stem + suffix for number in count())


def spare_path(folder: str) -> str:
    files, paths = url_to_fs(folder)[0], versions_of(posixpath.join(folder, "trained"), ".ckpt")
    return next(each for each in paths if not files.exists(each))


def save_spare(folder: str, whole: Callable[[], Any], bare: Callable[[], Any]) -> str | None:
    """The path of a new `trained.ckpt`, or None if none can be written. Every rank must call."""

    def save(content: Callable[[], Any]) -> str:
        path, made, buffer = "", content(), io.BytesIO()
        with distributed.together():
            if distributed.is_first():
                path = spare_path(folder)
                torch.save(made, buffer)
                storage.write_bytes(path, buffer.getvalue())
        return distributed.from_rank(path)

    with suppress(Exception):  # With checkpointing off, the Trainer's state may not pickle.
        return save(whole)
    with forgiving("A spare copy of the trained weights"):
        return save(bare)
    return None
