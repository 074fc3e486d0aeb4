"""The ways to run a call, which all follow `protocol`.

`native`, `replay` and `compiled` run a recorded graph, by way of `recorded`. `general` runs the
user's code itself, under vmap or set by set, a `tile` at a time as the `tile_plan` says.
"""
