"""Which executor the default backend chooses for each case, on a CPU.

The cases that the native executor declines are listed by name. So a test fails if it stops taking a
case, and also if it starts to take one.
"""

import torch


def _with_both_inputs(*names):
    return [f"{name}-{inputs}" for name in names for inputs in ("shared", "per-set")]


# These can be recorded, but the native executor has no kernels for them.
REPLAYED = {
    *_with_both_inputs(
        "Embedding-scale_grad_by_freq=True",
        *(f"EmbeddingBag-mode={mode}" for mode in ("sum", "mean", "max")),
        *(f"EmbeddingBag-mode={mode}-padding_idx=1" for mode in ("sum", "mean", "max")),
        "EmbeddingBag-mode=sum-include_last_offset=True-sparse=True",
    ),
    *("MultivariateNormal", "log_prob"),
    # They mix float32 and float64.
    *("gpt2-shared-eval", "gpt2-per-set", "gpt2-checkpointed"),
    *("llama-shared-eval", "llama-per-set", "t5-shared-eval", "t5-per-set"),
}
# By default, a recording stops at an operator that has neither a native kernel nor a batching rule.
UNKNOWN_OPERATOR = {
    *("FractionalMaxPool2d-fixed", "FractionalMaxPool2d-3"),
    *("FractionalMaxPool3d-fixed", "FractionalMaxPool3d-3"),
    "CTCLoss",
}
NOT_RECORDED = {
    *("RNN-packed", "GRU-packed", "LSTM-packed", "TripletMarginWithDistanceLoss"),
    *("caches-on-self", "scripted-child", "randint", "Function-with-vmap-rule"),
}
SET_BY_SET = {
    *("branch", "item", "boolean-index", "nonzero", "numpy", "caught-error"),
    *("old-Function", "gradient-hook", "adjoint", "CrossMapLRN2d-0.5"),
    *("scripted-root-eval", "scripted-embedding"),
}
DECLINED = (
    dict.fromkeys(REPLAYED, "replay")
    | dict.fromkeys(UNKNOWN_OPERATOR | NOT_RECORDED, "vmap")
    | dict.fromkeys(SET_BY_SET, "set by set")
)

# BatchNorm with momentum=None reads its counter in Python. So these run under vmap if each set has
# buffers of its own, and natively if the sets share the module's.
READ_A_BUFFER = {"BatchNorm1d-None", *(f"composition-{i}" for i in (4, 8, 10, 11))}
# Of the cases that run natively, guards cover all but these and the Hugging Face models.
NOT_GUARDED = {"SyncBatchNorm", *["laplacian"] * (torch.__version__ < "2.12")}
# In the replay, torch runs a derivative of these one set at a time, and warns of it.
LACK_A_BATCHING_RULE = {"Mish", "Mish-True", *(f"MaxUnpool{rank}d" for rank in (1, 2, 3))}


def by_default(case):
    return DECLINED.get(str(case), "native")
