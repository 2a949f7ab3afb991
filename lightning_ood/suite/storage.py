"""The file format: a safetensors file, whose metadata holds a JSON tree around the tensors.

The metadata has `format`, `version`, `checksum` and `tree`. In the tree, `{"$tensor": key}` stands
for a tensor. If it is stored losslessly in a narrower dtype, `"$as"` gives the original dtype.
Nothing in a file names code to import or run.
"""

import errno
import hashlib
import json
import os
import pathlib
import posixpath
import re
import uuid
from collections.abc import Mapping
from contextlib import suppress
from typing import IO, Any

import numpy as np
import safetensors.torch
import torch
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem
from safetensors import SafetensorError
from torch import Tensor

from lightning_ood.suite.migrations import VERSION, upgraded

FORMAT = "lightning_ood"

Path = str | os.PathLike[str]

_NARROWER = {torch.float32: torch.float16, torch.int64: torch.int32}

# How mounted object stores refuse `rename` and `fsync`.
_UNSUPPORTED = {errno.ENOSYS, errno.ENOTSUP, errno.EPERM, errno.EACCES, errno.EINVAL, errno.EXDEV}


def write(path: Path, tree: Mapping[str, Any], **metadata: str) -> None:
    write_bytes(path, serialised(tree, **metadata))


def serialised(tree: Mapping[str, Any], **metadata: str) -> bytes:
    _require_text_keys(tree)
    tensors: dict[int, Tensor] = {}
    narrow: dict[int, Tensor] = {}

    def encode(value: object) -> object:
        if isinstance(value, np.generic):
            return value.item()
        if not isinstance(value, Tensor):
            raise ValueError(
                f"A {type(value).__name__} cannot be saved. A detector's attributes must be "
                "tensors, numbers, text, or lists of these; or a module on its own."
            )
        if id(value) not in tensors:  # Keeping the tensor keeps its id from being used again.
            tensors[id(value)], narrow[id(value)] = value, _narrowed(value)
        node = {"$tensor": str(list(tensors).index(id(value)))}
        return node if narrow[id(value)] is value else node | {"$as": str(value.dtype)}

    text = json.dumps(tree, default=encode)
    # Copies, since safetensors refuses tensors that share memory.
    copies = {
        str(key): tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for key, tensor in enumerate(narrow.values())
    }
    metadata |= {"format": FORMAT, "version": str(VERSION), "checksum": _checksum(text, copies)}
    return safetensors.torch.save(copies, metadata | {"tree": text})


def _narrowed(tensor: Tensor) -> Tensor:
    if tensor.numel() < 2**12 or (dtype := _NARROWER.get(tensor.dtype)) is None:
        return tensor
    fits = (part.to(dtype).to(part.dtype).equal(part) for part in (tensor[..., :8], tensor))
    return tensor.to(dtype) if all(fits) else tensor


def _require_text_keys(node: object) -> None:
    """Refuse keys that are not strings, which JSON would silently turn into strings."""
    if isinstance(node, Mapping):
        if odd := [key for key in node if not isinstance(key, str)]:
            raise ValueError(f"A dict with the key {odd[0]!r} cannot be saved. Keys must be text.")
        node = list(node.values())
    for each in node if isinstance(node, list | tuple) else ():
        _require_text_keys(each)


def _checksum(tree: str, tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256(tree.encode())
    for key, tensor in sorted(tensors.items()):
        digest.update(f"{key} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data if tensor.numel() else b"")
    return digest.hexdigest()


def write_bytes(path: Path, content: bytes) -> None:
    """Write a file, atomically where the file system allows."""
    # Lightning uses fsspec too. Local files avoid fsspec's transactions, which pass through the
    # system's temporary folder, from which a move to another disk is not atomic.
    files, target = url_to_fs(os.fspath(path))
    files.makedirs(posixpath.dirname(target), exist_ok=True)
    if isinstance(files, LocalFileSystem):
        _write_through_draft(pathlib.Path(target), content)
        remove_drafts(posixpath.dirname(target), re.escape(posixpath.basename(target)))
        return
    with files.transaction as transaction, files.open(target, "wb") as file:
        if not hasattr(file, "commit"):  # Arrow's files are complete once they are closed.
            transaction.files.clear()
        file.write(content)


def _write_through_draft(target: pathlib.Path, content: bytes) -> None:
    draft = pathlib.Path(f"{target}.{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        with suppress(FileNotFoundError):
            draft.replace(target)
            return
        _write_through_draft(target, content)  # Another writer removed the draft as stale.
    except OSError as error:
        if error.errno not in _UNSUPPORTED or not draft.exists():
            raise
        with suppress(OSError):  # A mount may allow deleting but not overwriting, or the reverse.
            target.unlink()
        target.write_bytes(content)
    finally:
        with suppress(OSError):
            draft.unlink()


def remove_drafts(folder: str, targets: str) -> None:
    """Delete temporary files that killed writers left, for file names that match `targets`."""
    with suppress(OSError):
        for path in pathlib.Path(folder).glob("*.tmp"):
            if re.fullmatch(rf"({targets})\.[0-9a-f]{{32}}\.tmp", path.name):
                path.unlink()


def metadata_of(path: Path) -> dict[str, str]:
    """The file's metadata, or an empty dict unless some version of this library wrote it."""
    files, source = url_to_fs(os.fspath(path))
    with suppress(OSError, ValueError), files.open(source, "rb") as file:
        if (metadata := _metadata(file)).get("format") == FORMAT:
            return metadata
    return {}


def read(path: Path, *, tensors: bool = True) -> Any:
    """The file's tree, upgraded. With `tensors=False` only the header is read, with no checksum."""
    files, source = url_to_fs(os.fspath(path))
    with files.open(source, "rb") as file:
        try:
            metadata = _metadata(file)
            if metadata.get("format") != FORMAT:
                raise ValueError("it was not written by this library")
            if (version := int(metadata["version"])) > VERSION:
                raise ValueError(
                    f"it has format version {version}, newer than the {VERSION} that "
                    "this release reads. Upgrade lightning_ood"
                )
            file.seek(0)
            stored = safetensors.torch.load(file.read()) if tensors else None
            checked = stored is not None and version > 1  # Version 1 had no checksum.
            if checked and metadata["checksum"] != _checksum(metadata["tree"], stored or {}):
                raise ValueError("it is damaged, as its checksum does not match")

            def decode(node: dict[str, Any]) -> Any:
                if node.keys() - {"$as"} != {"$tensor"}:
                    return node
                if stored is not None and "$as" in node:
                    wide = {str(dtype): dtype for dtype in _NARROWER}[node["$as"]]
                    stored[node["$tensor"]] = stored[node["$tensor"]].to(wide)
                return None if stored is None else stored[node["$tensor"]]

            return upgraded(json.loads(metadata["tree"], object_hook=decode), version)
        except (SafetensorError, KeyError, TypeError) as error:
            raise ValueError(
                f"Cannot load {path}: it is truncated or damaged ({error})."
            ) from error
        except ValueError as error:
            raise ValueError(f"Cannot load {path} as a detector suite: {error}.") from error


def _metadata(file: IO[bytes]) -> dict[str, str]:
    size = int.from_bytes(file.read(8), "little")
    header = file.read(size) if size < 10**8 else b""
    if len(header) != size or not header.startswith(b"{"):
        raise ValueError("it is truncated, or not a safetensors file")
    metadata = json.loads(header).get("__metadata__")
    return metadata if isinstance(metadata, dict) else {}
