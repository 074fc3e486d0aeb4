"""Named tensors in safetensors files, with a format name, a version and checksums."""

import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor

PathLike = str | os.PathLike[str]

_METADATA = {"format", "version", "names", "crc32", "header_crc32"}
_BAD_SHAPE_OR_NAME = KeyError, TypeError, RuntimeError, OverflowError


def save(tensors: Mapping[str, Tensor], path: PathLike, kind: str, version: int) -> None:
    # safetensors sorts the names, so their order is stored separately.
    names = json.dumps([*tensors])
    metadata = {"format": f"hyperloss.{kind}", "version": str(version), "names": names}
    write_tensors(tensors, metadata | _checksums(tensors, metadata), path)


def _checksums(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> dict[str, str]:
    """CRC-32s of the UTF-8 names and their data, and of the format, version, dtypes and shapes."""
    total, header = 0, [metadata["format"], metadata["version"]]
    for name, tensor in tensors.items():
        data = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous().view(-1)
        total = zlib.crc32(name.encode(), total)
        if len(data):  # A tensor with one entry is contiguous whatever its stride.
            octets = data.as_strided(data.shape, [1]).view(torch.uint8)
            total = zlib.crc32(octets.numpy().data, total)
        header.append(f"{tensor.dtype}{list(tensor.shape)}")
    return {"crc32": str(total), "header_crc32": str(zlib.crc32(" ".join(header).encode()))}


def write_tensors(tensors: Mapping[str, Tensor], metadata: dict[str, str], path: PathLike) -> None:
    with replacing(path) as temporary:
        # safetensors refuses tensors that share memory, or have gaps. This is the only copy.
        copies = {
            name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
            for name, tensor in tensors.items()
        }
        try:
            safetensors.torch.save_file(copies, temporary, metadata)
        except KeyError as error:
            raise TypeError(f"Cannot write {path}: safetensors has no {error}.") from None


def check_destination(path: PathLike) -> Path:
    destination = Path(path).expanduser().resolve()
    if not destination.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: its folder does not exist.")
    if destination.is_dir() or os.fspath(path).endswith(("/", os.sep)):
        raise IsADirectoryError(f"Cannot write {path}: it is a folder.")
    if destination.exists() and not destination.is_file():
        raise OSError(f"Cannot write {path}: it is not a regular file.")
    if destination.exists() and not os.access(destination, os.W_OK):
        raise PermissionError(f"Cannot write {path}: it is read-only.")
    if not os.access(destination.parent, os.W_OK):
        raise PermissionError(f"Cannot write {path}: its folder is read-only.")
    return destination


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """A file to write, which then replaces `path`. On an error, `path` stays as it was.

    An existing file keeps its permissions and, where allowed, its owner.
    """
    destination = check_destination(path)
    prefix = f".{zlib.crc32(os.fsencode(destination.name)):08x}.hyperloss-"
    # A folder, because safetensors makes temporary files of its own.
    folder = Path(tempfile.mkdtemp(prefix=prefix, dir=destination.parent))
    try:
        (temporary := folder / "new").touch()
        before = (destination if destination.exists() else temporary).stat()
        yield temporary
        with open(temporary, "rb+") as file:
            os.fsync(file.fileno())
        with suppress(OSError, AttributeError):  # It may not be allowed, and Windows has none.
            os.chown(temporary, before.st_uid, before.st_gid)
        temporary.chmod(before.st_mode)
        temporary.replace(destination)
    except (OSError, safetensors.SafetensorError) as error:
        # If the folder is gone, another save to this path has just finished, and counts as later.
        if folder.exists() or not destination.exists():
            raise OSError(f"Cannot write {path}: {error}") from error
    else:  # A process that was killed may have left its folder behind.
        for other in destination.parent.glob(f"{prefix}*"):
            with suppress(OSError):  # Moving it is atomic, so a live writer sees all or nothing.
                other.rename(folder / other.name)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def load(path: PathLike, kind: str, version: int) -> tuple[dict[str, Tensor], int]:
    """The tensors and version of a file that `save` wrote with this `kind`, up to `version`."""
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
            tensors = {name: file.get_tensor(name).clone() for name in names}
            # Files of earlier releases have one of the checksums, or neither.
            changed = any(metadata.get(k, v) != v for k, v in _checksums(tensors, metadata).items())
            if changed or metadata.keys() - _METADATA:
                raise ValueError(f"{path} is damaged: its contents do not match its checksum.")
            return tensors, int(metadata["version"])
    except (safetensors.SafetensorError, json.JSONDecodeError, *_BAD_SHAPE_OR_NAME) as error:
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
