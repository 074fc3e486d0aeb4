"""Speed and memory of hyperloss beside what users write by hand. Run `python -m benchmarks`."""
