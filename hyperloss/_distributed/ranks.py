"""Splitting K rows over the ranks of a `torch.distributed` group, and gathering them again.

Every transfer begins with an exchange of short JSON messages, called notes. A rank that has failed,
or that holds different shapes, says so in its note, and all ranks raise instead of deadlocking.
Ctrl-C counts as a failure. It is held back during a transfer, until the others expect a note again.
"""

import atexit
import json
import os
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import wraps
from typing import Any, TypeAlias, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hyperloss._core.forking import cached_property
from hyperloss._core.interrupts import uninterrupted
from hyperloss._core.inventory import Inventory
from hyperloss._distributed.digest import Digest, difference

Distributed: TypeAlias = "bool | dist.ProcessGroup"

F = TypeVar("F", bound=Callable[..., Any])

# For a process group that this module initialises. No rank may finish further ahead of another.
_TIMEOUT = timedelta(minutes=10)
_NOTE_BYTES = 1024  # A longer note takes a second round.


def check_distributed(distributed: object) -> None:
    group = dist.is_available() and isinstance(distributed, dist.ProcessGroup)
    if not (group or isinstance(distributed, bool)):
        raise TypeError(
            "distributed must be True, False or a process group that this rank belongs to, "
            f"but got {distributed!r}."
        )


def _group(distributed: Distributed, device: torch.device) -> Any:
    if not isinstance(distributed, bool):
        return distributed
    if not dist.is_available():
        return None
    if not dist.is_initialized() and {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        backend = dist.get_default_backend_for_device(device)
        both = backend if device.type == "cpu" else f"cpu:gloo,{device.type}:{backend}"
        dist.init_process_group(both, timeout=_TIMEOUT)
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    return dist.group.WORLD if dist.is_initialized() else None


def _uninterrupted(method: F) -> F:
    """Hold Ctrl-C back during `method`, whose transfers belong together."""

    @wraps(method)
    def held_back(ranks: "Ranks", *args: Any, **kwargs: Any) -> Any:
        if ranks.size == 1:
            return method(ranks, *args, **kwargs)
        with uninterrupted():
            return method(ranks, *args, **kwargs)

    return held_back  # type: ignore[return-value]


class Ranks:
    """The processes that make one call together. With just one, nothing is sent or copied.

    Tensors go through the device of `module`, which picks the group's backend. Notes go through the
    CPU if the group can, since Gloo needs no wait for a device, and raises where NCCL would abort.
    """

    def __init__(self, distributed: Distributed, module: nn.Module) -> None:
        check_distributed(distributed)
        self._group = None
        if distributed is not False:
            devices = (parameter.device for parameter in Inventory(module).parameters.values())
            self.device = next(devices, torch.device("cpu"))
            self._group = _group(distributed, self.device)
        self.size = 1 if self._group is None else dist.get_world_size(self._group)
        self.rank = 0 if self._group is None else dist.get_rank(self._group)
        self._all_know = False  # Whether the error that is being raised has reached every rank.
        self._own_random_state: Tensor | None = None

    @cached_property
    def _note_device(self) -> torch.device:
        has_cpu_backend = "cpu:" in dist.get_backend_config(self._group)
        return torch.device("cpu") if has_cpu_backend else self.device

    def share(self, count: int, rank: int | None = None) -> range:
        """The rows assigned to a rank. Shares differ by at most one row, and may be empty."""
        rank = self.rank if rank is None else rank
        each, extra = divmod(count, self.size)
        start = rank * each + min(rank, extra)
        return range(start, start + each + (rank < extra))

    def rows(self, count: int) -> slice:
        """The rows that this rank computes.

        A rank with an empty share computes row 0, which keeps its data and RNG state in sync.
        """
        share = self.share(count) or range(1)
        return slice(share.start, share.stop)

    @contextmanager
    def together(self) -> Iterator["Ranks"]:
        """If the block raises on any rank, it raises on all."""
        self._all_know = False
        try:
            yield self
            self._finish()
        except BaseException as error:
            self._tell(error)
            raise
        else:
            self._all_know = False  # For a block around this one.
        finally:
            if self._own_random_state is not None:
                torch.set_rng_state(self._own_random_state)
                self._own_random_state = None

    @_uninterrupted
    def _finish(self) -> None:
        self.exchange("the end of the call", None)
        self._all_know = True  # The others have left, and would not hear of a later Ctrl-C.

    @_uninterrupted
    def _tell(self, error: BaseException) -> None:
        if not self._all_know and self.size > 1:
            try:
                self._all_notes({"failure": f"{type(error).__name__}: {error}"})
            except RuntimeError:
                error.add_note("The other ranks could not be told of this error.")

    @_uninterrupted
    def exchange(self, step: str, note: Any) -> list[Any]:
        """All-gather `note`, which must be JSON-serialisable."""
        if self.size == 1:
            return [note]
        notes = self._all_notes({"step": step, "note": note})
        for rank, other in enumerate(notes):
            if "failure" in other:
                raise self._raised_on_all(
                    RuntimeError(f"Rank {rank} failed with {other['failure']}")
                )
        for rank, other in enumerate(notes):
            if other["step"] != notes[0]["step"]:
                raise self._raised_on_all(
                    RuntimeError(
                        f"The ranks are out of step: rank 0 is at {notes[0]['step']}, but rank "
                        f"{rank} is at {other['step']}. All must make the same distributed calls."
                    )
                )
        return [other["note"] for other in notes]

    def anywhere(self, step: str, flags: Sequence[bool]) -> list[bool]:
        """Which of `flags` are set on any rank."""
        return [any(column) for column in zip(*self.exchange(step, list(flags)), strict=True)]

    @_uninterrupted
    def agree(self, step: str, describe: Callable[[], Digest]) -> None:
        """Raise unless all ranks have the same digest.

        All ranks then use rank 0's RNG state until `together` exits.
        """
        if self.size == 1:
            return
        state = torch.get_rng_state()
        notes = self.exchange(step, [describe(), zlib.crc32(bytes(state.tolist()))])
        for rank, (other, _) in enumerate(notes):
            if found := difference(notes[0][0], other, "on rank 0", f"on rank {rank}"):
                raise self._raised_on_all(
                    ValueError(
                        f"The ranks disagree in {step}: {found}. They share one job, so give them "
                        "the same weights, data and seed. For data of their own, use "
                        "DistributedDataParallel without `distributed`."
                    )
                )
        if len({checksum for _, checksum in notes}) > 1:
            first = state.to(self._note_device, copy=True)
            self._send(dist.broadcast, first, group_src=0)
            if self._own_random_state is None and not torch.equal(first.cpu(), state):
                self._own_random_state = state
            torch.set_rng_state(first.cpu())

    @_uninterrupted
    def gather(self, local: Mapping[str, Tensor], count: int) -> dict[str, Tensor]:
        """All-gather each tensor from the ranks' `rows` into all `count` rows."""
        if self.size == 1:
            return dict(local)
        self._check_alike("gathering", local, skip=1)
        sizes = [len(self.share(count, rank)) for rank in range(self.size)]
        whole = {}
        for name, rows in local.items():
            slots = rows.new_empty(self.size, sizes[0], *rows.shape[1:], device=self.device)
            padded = torch.zeros_like(slots[0])
            padded[: len(rows)] = rows.detach()
            self._send(dist.all_gather, [_bytes(slot) for slot in slots], _bytes(padded))
            even = sizes[0] == sizes[-1]
            pieces = [slot[:size] for slot, size in zip(slots, sizes, strict=True)]
            whole[name] = (slots.flatten(0, 1) if even else torch.cat(pieces)).to(rows.device)
        return whole

    @_uninterrupted
    def fetch(
        self, local: Mapping[str, Tensor], count: int, wanted: list[int]
    ) -> dict[str, Tensor]:
        """As `gather`, but only the `wanted` rows are sent."""
        if self.size == 1:
            return {name: rows[wanted] for name, rows in local.items()}
        self._check_alike("fetching", local, skip=1)
        owners = [rank for rank in range(self.size) for _ in self.share(count, rank)]
        fetched = {}
        for name, rows in local.items():
            slots = rows.new_empty(len(wanted), *rows.shape[1:], device=self.device)
            for slot, index in zip(slots, wanted, strict=True):
                if owners[index] == self.rank:
                    slot.copy_(rows[index - self.rows(count).start])
                self._send(dist.broadcast, _bytes(slot), group_src=owners[index])
            fetched[name] = slots.to(rows.device)
        return fetched

    @_uninterrupted
    def add(self, local: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The sum of each tensor over the ranks, by one all-reduce for each dtype."""
        self._check_alike("adding", local, skip=0)
        totals = {}
        for dtype in dict.fromkeys(tensor.dtype for tensor in local.values()):
            same_dtype = {
                name: tensor.detach() for name, tensor in local.items() if tensor.dtype == dtype
            }
            flat = torch.cat([tensor.flatten().to(self.device) for tensor in same_dtype.values()])
            self._send(dist.all_reduce, flat)
            pieces = flat.split([tensor.numel() for tensor in same_dtype.values()])
            for (name, like), piece in zip(same_dtype.items(), pieces, strict=True):
                totals[name] = piece.view(like.shape).to(like.device)
        return totals

    def add_present(
        self, step: str, local: Sequence[Tensor | None], like: Sequence[Tensor]
    ) -> list[Tensor | None]:
        """As `add`, for gradients that may be None. A sum is None only if all its terms are."""
        if self.size == 1:
            return list(local)
        present = self.anywhere(step, [tensor is not None for tensor in local])
        totals = self.add(
            {
                str(i): torch.zeros_like(like[i]) if tensor is None else tensor.to_dense()
                for i, tensor in enumerate(local)
                if present[i]
            }
        )
        return [totals.get(str(i)) for i in range(len(local))]

    def _check_alike(self, step: str, local: Mapping[str, Tensor], skip: int) -> None:
        kinds = self.exchange(
            step, [f"{n} {[*t.shape[skip:]]} {t.dtype}" for n, t in local.items()]
        )
        if different := [kind for kind in kinds if kind != kinds[0]]:
            raise self._raised_on_all(
                ValueError(f"The ranks' results differ in kind: {kinds[0]} and {different[0]}.")
            )

    def _all_notes(self, note: dict[str, Any]) -> list[Any]:
        # Not `all_gather_object`, which would unpickle what it receives.
        text, capacity = json.dumps(note).encode(), _NOTE_BYTES
        while True:
            message = bytearray((len(text).to_bytes(8) + text[:capacity]).ljust(8 + capacity))
            local = torch.frombuffer(message, dtype=torch.uint8).to(self._note_device)
            slots = local.new_empty(self.size, len(local))
            self._send(dist.all_gather, list(slots), local)
            received = [bytes(row) for row in slots.tolist()]
            longest = max(int.from_bytes(row[:8]) for row in received)
            if longest <= capacity:
                return [json.loads(row[8:]) for row in received]
            capacity = longest

    def _send(self, collective: Callable[..., Any], *args: Any, **options: Any) -> None:
        try:
            collective(*args, group=self._group, **options)
        except RuntimeError as error:
            raise self._raised_on_all(
                RuntimeError(
                    f"Rank {self.rank} lost touch with the others: one has died, or did not make "
                    f"the same call within the process group's timeout. ({error})"
                )
            ) from error

    def _raised_on_all(self, error: Exception) -> Exception:
        self._all_know = True
        return error


def _bytes(tensor: Tensor) -> Tensor:
    """A view that every backend can send, whatever the dtype."""
    return tensor.view(-1).view(torch.uint8)
