"""The checkpoint file from which an interrupted `find_mask` resumes."""

import json
from collections.abc import Mapping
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

_VERSION = 1


class State(NamedTuple):
    """All that one round hands to the next."""

    done: int  # The number of finished rounds.
    candidates: dict[str, Mask]  # Tables of `[rows, ...]` tensors, for this rank's candidates.
    common: dict[str, Tensor]  # On the CPU, and the same on all ranks.


class Checkpoint:
    """The file holds all candidates, so any number of ranks can resume. Rank 0 writes it.

    Create this object before any random draw: it restores the first run's initial RNG state.

    Args:
        path: The file. If it exists, it must be from the same search.
        job: A digest of everything that the result depends on.
    """

    def __init__(self, path: storage.PathLike, job: Digest, stream: Stream, ranks: Ranks) -> None:
        self.path, self.job, self.stream, self.ranks = path, job, stream, ranks
        self.stored: dict[str, Tensor] = {}
        if Path(path).expanduser().exists():
            self.stored = storage.load(path, "search", _VERSION)[0]
            saved = _decode(self.stored["job"])
            if found := difference(saved, job, "in the file", "in this call"):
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

    def resume(self, state: State, count: int, like: Mapping[str, Tensor]) -> State:
        """The saved state, on the devices of `like`, or `state` if nothing was saved.

        The stream is advanced to its saved position.
        """
        stored, self.stored = self.stored, {}
        if not stored:
            return state
        jumps = {int(key): value for key, value in _table(stored, "stream").items()}
        self.stream.replay(int(stored["batches"]), jumps)
        if found := difference(_decode(stored["batch"]), self.stream.last(), "then", "now"):
            warn(
                f"The loader does not repeat the batches of the interrupted run ({found}). The "
                "search goes on, but may end at another mask. Seed the loader's own generator.",
                RuntimeWarning,
            )
        torch.set_rng_state(stored["random/now"])
        rows = self.ranks.rows(count)
        candidates = {
            kind: {name: t[rows].to(like[name].device) for name, t in _table(stored, kind).items()}
            for kind in state.candidates
        }
        return State(int(stored["done"]), candidates, _table(stored, "common"))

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


def _table(stored: dict[str, Tensor], kind: str) -> dict[str, Tensor]:
    prefix = f"{kind}/"
    return {key.removeprefix(prefix): t for key, t in stored.items() if key.startswith(prefix)}


def _encode(digest: Digest) -> Tensor:
    return torch.frombuffer(bytearray(json.dumps(digest).encode()), dtype=torch.uint8)


def _decode(text: Tensor) -> Digest:
    return json.loads(bytes(text.tolist()))
