"""Two ranks of one thread each, against one."""

import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

import hyperloss as hl
from benchmarks import losses, measure, scoring


def speed(device: str, seconds: float) -> None:
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (Path(folder, "store").as_uri(), device, seconds), 2)


def _rank(rank: int, store: str, device: str, seconds: float) -> None:
    torch.set_num_threads(1)
    if device != "cpu":
        torch.accelerator.set_device_index(rank)
    dist.init_process_group(
        dist.get_default_backend_for_device(device), store, world_size=2, rank=rank
    )
    masks = scoring.Problem(scoring.WORKLOADS["LeNet-5"]._replace(count=32), 3, device)
    sets = losses.Problem(losses.WORKLOADS["cnn"], device, scale=4)
    engines = {split: sets.engine(distributed=split) for split in (False, True)}

    def search(distributed: bool) -> list[torch.Tensor]:
        options = {
            "rounds": 3,
            "effort": 0.1,
            "cycles": 2,
            "population": 4,
            "trial_steps": 10,
            "seed": 0,
            "progress": False,
            "select": "*.weight",  # The output layer too.
        }
        hl.pruning.find_mask(
            masks.module, scoring.LOSS, masks.batches, 0.9, distributed=distributed, **options
        )
        return []  # Rounding may send two searches different ways, so masks are not compared.

    jobs = {
        "score_masks: 32 masks of LeNet-5": masks.engine,
        "the same, gradients=False": partial(masks.engine, gradients=False),
        "find_mask: LeNet-5, population 4": search,
        "loss and gradient: cnn, K 64": lambda distributed: engines[distributed](),
    }
    rows = []
    for name, job in jobs.items():
        one, two = partial(job, distributed=False), partial(job, distributed=True)
        measure.check_equal({"one rank": one, "two ranks": two}, 5e-2)
        rounds: list[tuple[float, float]] = []
        while len(rounds) < 3 or sum(map(sum, rounds)) < seconds:
            # Rank 1 waits while rank 0 works alone. Both go by one clock, to stop together.
            taken = torch.tensor([_time(one if rank == 0 else list), _time(two)], device=device)
            dist.broadcast(taken, 0)
            rounds.append(tuple(taken.tolist()))
        alone, together = (1e3 * statistics.median(column) for column in zip(*rounds, strict=True))
        rows.append([name, alone, together, f"{alone / together:.2f}x"])
    if rank == 0:
        measure.print_table(
            "One thread a rank", ["job", "1 rank, ms", "2 ranks, ms", "speed"], rows
        )
    dist.destroy_process_group()


def _time(run: measure.Contender) -> float:
    dist.barrier()
    start = time.perf_counter()
    run()
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter() - start
