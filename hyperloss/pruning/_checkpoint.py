"""The checkpoint file from which an interrupted `find_mask` resumes."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from hyperloss._core.errors import warn
from hyperloss._core.masks import Mask
from hyperloss._distributed.digest import Digest, difference
from hyperloss._distributed.ranks import Ranks
from hyperloss._io import storage
from hyperloss._training.batches import Stream

_VERSION = 2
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
    """

    def __init__(
        self,
        path: storage.PathLike,
        describe: Callable[[int], Digest],
        stream: Stream,
        ranks: Ranks,
    ) -> None:
        self.path, self.job, self.stream, self.ranks = path, describe(_VERSION), stream, ranks
        self.stored: dict[str, Tensor] = {}
        if Path(path).expanduser().exists():
            self.stored, self.version = storage.load(path, "search", _VERSION)
            saved = _decode(self.stored["job"])
            if found := difference(saved, describe(self.version), "in the file", "in this call"):
                raise ValueError(
                    f"{path} is from another search: {found}. Resume with the same arguments and "
                    "starting weights, or give another checkpoint_path."
                )
            torch.set_rng_state(self.stored["random/start"])
        elif ranks.rank == 0:
            storage.check_destination(path)
        self.start = torch.get_rng_state()
        if len(set(ranks.exchange("resuming", int(self.stored.get("done", 0))))) > 1:
            raise ValueError(f"{path} is not the same on all ranks. Put it on a shared disk.")

    def resume(self, like: Mapping[str, Tensor]) -> State | None:
        """This rank's part of the saved state, if any, on the devices of the tensors in `like`.

        The stream is advanced to its saved position.
        """
        stored, self.stored = self.stored, {}
        if not stored:
            return None
        jumps = {int(key): value for key, value in _table(stored, "stream").items()}
        self.stream.replay(int(stored["batches"]), jumps)
        if found := difference(_decode(stored["batch"]), self.stream.last(), "then", "now"):
            warn(
                f"The loader does not repeat the batches of the interrupted run ({found}). The "
                "search goes on, but may end at another mask. Seed the loader's own generator.",
                RuntimeWarning,
            )
        torch.set_rng_state(stored["random/now"])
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
        if self.ranks.rank:
            return
        tables["common"] = state.common
        tables["random"] = {"start": self.start, "now": torch.get_rng_state()}
        tables["stream"] = {str(index): value for index, value in self.stream.jumps.items()}
        tensors = {f"{kind}/{n}": t for kind, table in tables.items() for n, t in table.items()}
        tensors |= {"job": _encode(self.job), "batch": _encode(self.stream.last())}
        numbers = {"done": state.done, "batches": self.stream.taken}
        tensors |= {key: torch.tensor(value, device="cpu") for key, value in numbers.items()}
        storage.save(tensors, self.path, "search", _VERSION)


def masked_in(path: storage.PathLike | None) -> list[str]:
    """The weights that the checkpoint at `path` has masks for, if there is one."""
    if path is None or not Path(path).expanduser().exists():
        return []
    return list(_table(storage.load(path, "search", _VERSION)[0], "masks"))


def _table(stored: dict[str, Tensor], kind: str) -> dict[str, Tensor]:
    prefix = f"{kind}/"
    return {key.removeprefix(prefix): t for key, t in stored.items() if key.startswith(prefix)}


def _encode(digest: Digest) -> Tensor:
    return torch.frombuffer(bytearray(json.dumps(digest).encode()), dtype=torch.uint8)


def _decode(text: Tensor) -> Digest:
    return json.loads(bytes(text.tolist()))
