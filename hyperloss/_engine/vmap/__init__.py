"""The general path, which runs the user's code itself: under vmap, or set by set.

`general` runs a call a `tile` at a time, as its `tile_plan` says, with the `rules` in force.
"""
