"""Times a hyperloss call beside the same job in plain `torch.func`."""

import timeit

import torch


def compare(title, ours, plain, explanation, rounds, **tolerances):
    """Check that the two functions agree, then print their speeds and how hyperloss runs."""
    torch.testing.assert_close(ours(), plain(), **tolerances)
    pairs = [(_milliseconds(ours), _milliseconds(plain)) for _ in range(rounds)]
    ours_ms, plain_ms = torch.tensor(pairs).quantile(0.5, 0).tolist()
    print(f"\n{title}")
    print(f"  torch.func {plain_ms:8.2f} ms")
    print(f"  hyperloss  {ours_ms:8.2f} ms, {plain_ms / ours_ms:.1f}x the speed")
    print(*(line for line in str(explanation).splitlines() if "runs:" in line), sep="\n")


def _milliseconds(function):
    """The mean over calls that last at least 50 ms in all."""

    def call():
        function()
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()

    seconds = []
    while sum(seconds) < 0.05:
        seconds.append(timeit.timeit(call, number=1))
    return 1e3 * sum(seconds) / len(seconds)
