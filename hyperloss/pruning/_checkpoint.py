"""The checkpoint file from which an interrupted `find_mask` resumes."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperloss._core.masks import Mask
from hyperloss._distributed.digest import Digest, difference
from hyperloss._distributed.ranks import Ranks
from hyperloss._io import storage
from hyperloss._training.batches import Batch
from hyperloss.pruning._fingerprints import FingerprintedStream
from hyperloss.pruning._generators import python_states, set_python_states

_VERSION = 3  # Earlier ones have no fingerprints, and their defaults left fewer weights dense.
_NOT_CANDIDATES = ("common", "random", "stream")


class State(NamedTuple):
    """All that one round hands to the next."""

    done: int  # The number of finished rounds.
    candidates: dict[str, Mask]  # Tables of `[rows, ...]` tensors, for this rank's candidates.
    common: dict[str, Tensor]  # On the CPU, and the same on all ranks.
    # Only for a state that was loaded: the number of candidates on all ranks, and the format.
    total: int = 0
    version: int = _VERSION


class Checkpoint:
    """The file holds all candidates, so any number of ranks can resume. Rank 0 writes it.

    Create this object before any random draw: it restores the first run's initial RNG state.

    Args:
        path: The file. If it exists, it must be from the same search.
        describe: Gives a digest of everything that the result depends on, for a format version.
        probe: Gives a digest of what the loss computes on a batch.
    """

    def __init__(
        self,
        path: storage.PathLike,
        describe: Callable[[int], Digest],
        probe: Callable[[Batch], Digest],
        stream: FingerprintedStream,
        ranks: Ranks,
    ) -> None:
        self.path, self.stream, self.ranks = path, stream, ranks
        self._probe, self._probed = probe, Digest()
        self.stored, self.version = _read(path)
        # A search from an earlier release stays in format 2, which tells of its older defaults.
        self.job = describe(max(self.version, 2))
        if self.stored:
            job = self.job if self.version > 1 else describe(1)
            self._check("job", job, "Resume with the same arguments and starting weights")
            torch.set_rng_state(self.stored["random/start"])
            if "random/python start" in self.stored:
                set_python_states(_decode(self.stored["random/python start"]))
        elif ranks.rank == 0:
            storage.check_destination(path)
        self.start, self.python_start = torch.get_rng_state(), python_states()
        if len(set(ranks.exchange("resuming", int(self.stored.get("done", 0))))) > 1:
            raise ValueError(f"{path} is not the same on all ranks. Put it on a shared disk.")

    def resume(self, like: Mapping[str, Tensor]) -> State | None:
        """This rank's part of the saved state, if any, on the devices of the tensors in `like`.

        The stream is advanced to its saved position.
        """
        if not (stored := self.stored):
            return None
        jumps = {int(key): value for key, value in _table(stored, "stream").items()}
        self.stream.replay(int(stored["batches"]), jumps)
        remedy = "Resume with the same data, and seed any generator that the loader has of its own"
        self._check("batch", self._data(), remedy)
        if self.version >= 3:
            self._check("loss", self._loss(), "Resume with the same loss_fn and module")
        self.stored = {}
        torch.set_rng_state(stored["random/now"])
        if "random/python now" in stored:
            set_python_states(_decode(stored["random/python now"]))
        count = len(next(iter(_table(stored, "masks").values())))
        rows, first = self.ranks.rows(count), like[next(iter(_table(stored, "masks")))]
        candidates: dict[str, Mask] = {}
        for key, tensor in stored.items():
            kind, _, name = key.partition("/")
            if name and kind not in _NOT_CANDIDATES:
                owner = like.get(json.loads(name)[0] if kind == "slots" else name, first)
                candidates.setdefault(kind, {})[name] = tensor[rows].to(owner.device)
        return State(int(stored["done"]), candidates, _table(stored, "common"), count, self.version)

    def save(self, state: State, count: int) -> None:
        tables = {kind: self.ranks.gather(local, count) for kind, local in state.candidates.items()}
        loss = self._loss()
        if self.ranks.rank:
            return
        tables["common"] = state.common
        tables["random"] = {"start": self.start, "now": torch.get_rng_state()}
        if (now := python_states()) != self.python_start:
            tables["random"]["python start"] = _encode(self.python_start)
            tables["random"]["python now"] = _encode(now)
        tables["stream"] = {str(index): value for index, value in self.stream.jumps.items()}
        tensors = {f"{kind}/{n}": t for kind, table in tables.items() for n, t in table.items()}
        tensors |= {"job": _encode(self.job), "batch": _encode(self._data()), "loss": _encode(loss)}
        numbers = {"done": state.done, "batches": self.stream.taken}
        tensors |= {key: torch.tensor(value, device="cpu") for key, value in numbers.items()}
        storage.save(tensors, self.path, "search", max(self.version, 2))

    def _data(self) -> Digest:
        return self.stream.last() | (self.stream.fingerprints.digest() if self.version >= 3 else {})

    def _loss(self) -> Digest:
        if not self._probed and self.version >= 3 and self.stream.first is not None:
            self._probed = self._probe(self.stream.first)
        return self._probed

    def _check(self, key: str, now: Digest, remedy: str) -> None:
        if found := difference(_decode(self.stored[key]), now, "in the file", "in this call"):
            raise ValueError(
                f"{self.path} is from another search: {found}. {remedy}, or give another "
                "checkpoint_path."
            )


def masked_by_an_earlier_release(path: storage.PathLike | None) -> list[str]:
    """The weights that the checkpoint at `path` has masks for, if it is of an earlier format."""
    stored, version = ({}, _VERSION) if path is None else _read(path)
    return list(_table(stored, "masks")) if version < 3 else []


def _read(path: storage.PathLike) -> tuple[dict[str, Tensor], int]:
    exists = Path(path).expanduser().exists()
    return storage.load(path, "search", _VERSION) if exists else ({}, _VERSION)


def _table(stored: dict[str, Tensor], kind: str) -> dict[str, Tensor]:
    prefix = f"{kind}/"
    return {key.removeprefix(prefix): t for key, t in stored.items() if key.startswith(prefix)}


def _encode(value: Any) -> Tensor:
    return torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)


def _decode(text: Tensor) -> Any:
    return json.loads(bytes(text.tolist()))
