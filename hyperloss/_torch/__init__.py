"""Every use of a private torch API.

Each function is here because torch has no public way to do its job. `tests/test_internals.py`
exercises them one by one, so a torch release that moves one fails there first.
"""

from hyperloss._torch.autograd import (
    hooks_suspended,
    may_overwrite_saved,
    memory_key,
    pin,
    saving_unseen,
)
from hyperloss._torch.checkpoint import checkpoints_bypassed
from hyperloss._torch.functorch import (
    below_transforms,
    current_level,
    hollow,
    ignoring_subclasses,
    is_batched,
    is_ordinary,
    layers,
    only_vmap,
    physical,
    rebatch,
    requires_grad,
    transformed,
    transforms,
    unbatch,
    untransformed,
)
from hyperloss._torch.modes import OperatorMode, enter, is_recording, operators_are_watched, record
from hyperloss._torch.modules import (
    BOOKKEEPING,
    COMPILED_CALL,
    HOOK_TABLES,
    BatchNorm,
    RunningNorm,
    convolution_of,
    has_hooks,
    parametrizations_are_cached,
    pre_hooks,
    pruned_attribute,
    rename_parameter,
    renaming,
    wrapped_child,
)
from hyperloss._torch.operators import (
    DIFFERENTIABLE_SAMPLERS,
    NN,
    PACK_SEQUENCE,
    PAD_SEQUENCE,
    VIEWS,
    WEIGHT_NORM,
    onednn_linear,
)
