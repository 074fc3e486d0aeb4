"""Splitting work over the ranks of a `torch.distributed` group."""
