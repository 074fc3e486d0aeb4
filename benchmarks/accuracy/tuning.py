"""The one procedure that tunes every method that trains, on held-out training images."""

from benchmarks.accuracy.runs import Run, result_of

SEED = 100  # The results use others.
START = {"lr": 0.1, "weight_decay": 2e-3}
FACTORS = {"lr": 2, "weight_decay": 2.5}
MOST_MOVES = 6


def tune(task, method, options):
    """Multiply, or else divide, each setting in turn for as long as accuracy rises."""

    def accuracy(settings):
        return result_of(Run(task, method, settings, SEED, validation=True), options)["accuracy"]

    def climb(settings, name, factor):
        for _ in range(MOST_MOVES):
            changed = settings | {name: float(f"{settings[name] * factor:.3g}")}
            if accuracy(changed) <= accuracy(settings):
                break
            settings = changed
        return settings

    best = START
    for name, factor in FACTORS.items():
        higher = climb(best, name, factor)
        best = climb(best, name, 1 / factor) if higher == best else higher
    return best
