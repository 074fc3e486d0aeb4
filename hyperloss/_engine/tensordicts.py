"""A TensorDict states the leading axes of its tensors, so it must follow when K comes or goes."""

import sys
from collections.abc import Iterable
from typing import Any

import torch


def add_axis(objects: Iterable[Any], count: int) -> None:
    for state in _states(objects):
        state["_batch_size"] = torch.Size([count, *state["_batch_size"]])
        if state.get("_td_dim_names"):
            state["_td_dim_names"] = [None, *state["_td_dim_names"]]
        if "stack_dim" in state:
            state["stack_dim"] += 1


def remove_axis(objects: Iterable[Any]) -> None:
    for state in _states(objects):
        if state.get("stack_dim") == 0:
            raise TypeError("PerSet got a lazy stack of TensorDicts. Pass its `.contiguous()`.")
        state["_batch_size"] = state["_batch_size"][1:]
        if state.get("_td_dim_names"):
            state["_td_dim_names"] = state["_td_dim_names"][1:]
        if "stack_dim" in state:
            state["stack_dim"] -= 1


def _states(objects: Iterable[Any]) -> list[dict[str, Any]]:
    if (tensordict := sys.modules.get("tensordict")) is None:
        return []
    return [vars(value) for value in objects if isinstance(value, tensordict.TensorDictBase)]
