"""The contract of `Target`, checked for every case in every way that the engine can run."""
