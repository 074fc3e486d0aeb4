"""Named tensors in safetensors files, with a format name and version."""

import json
import os
import uuid
from collections.abc import Mapping
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor

PathLike = str | os.PathLike[str]


def save(tensors: Mapping[str, Tensor], path: PathLike, kind: str, version: int) -> None:
    # safetensors sorts the names, so their order is stored separately.
    names = json.dumps([*tensors])
    metadata = {"format": f"hyperloss.{kind}", "version": str(version), "names": names}
    write(encode(tensors, metadata), path)


def encode(tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> bytes:
    copies = {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in tensors.items()
    }
    return safetensors.torch.save(copies, metadata)


def check_destination(path: PathLike) -> Path:
    destination = Path(path).expanduser().resolve()
    if not destination.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: its folder does not exist.")
    if destination.is_dir():
        raise IsADirectoryError(f"Cannot write {path}: it is a folder.")
    return destination


def write(data: bytes, path: PathLike) -> None:
    """Write the whole file, or leave `path` as it was."""
    destination = check_destination(path)
    temporary = destination.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with open(temporary, "xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, destination)
    finally:
        temporary.unlink(missing_ok=True)


def load(path: PathLike, kind: str, version: int) -> dict[str, Tensor]:
    """Read a file that `save` wrote with this `kind`, at this `version` or an earlier one."""
    source = Path(path).expanduser()
    if not source.is_file():
        raise FileNotFoundError(f"There is no file at {path}.")
    try:
        with safetensors.safe_open(source, "pt") as file:
            metadata = file.metadata() or {}
            _check_format(path, metadata, kind, version)
            names = json.loads(metadata["names"])
            if sorted(names) != sorted(file.keys()):
                raise KeyError("its list of names does not match its tensors")
            # A copy, so that the result outlives any change to the mapped file.
            return {name: file.get_tensor(name).clone() for name in names}
    except (safetensors.SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
        raise ValueError(
            f"{path} is truncated, damaged or not a safetensors file ({error}). "
            "Files from `torch.save` are pickles, and are never loaded."
        ) from error


def _check_format(path: PathLike, metadata: dict[str, str], kind: str, newest: int) -> None:
    if metadata.get("format") != f"hyperloss.{kind}":
        raise ValueError(
            f"{path} is a safetensors file, but not a hyperloss {kind} file: "
            f"its format is {metadata.get('format')!r}."
        )
    if metadata.get("version") not in [str(version + 1) for version in range(newest)]:
        raise ValueError(
            f"{path} has format version {metadata.get('version')}, but this release reads up to "
            f"version {newest}. Upgrade hyperloss."
        )
