"""`backend="compile"`: a tile's forward and backward as graphs for `torch.compile`.

A graph is a recording of the general path, rules and autograd included, so it computes the same.
`fingerprint` tells when a recording is still true, `capture` makes one, and `route` runs them.
"""
