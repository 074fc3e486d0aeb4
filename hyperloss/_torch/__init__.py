"""Every use of a private torch API.

Each function is here because torch has no public way to do its job. `tests/test_internals.py`
exercises them one by one, so a torch release that moves one fails there first.
"""

from hyperloss._torch.autograd import (
    hooks_suspended,
    in_backward,
    may_overwrite_saved,
    memory_key,
    owns_memory,
    pin,
    replaying_views,
    saving_unseen,
    version,
    view_base,
)
from hyperloss._torch.checkpoint import checkpoints_bypassed
from hyperloss._torch.functorch import (
    Wrapper,
    apply_untransformed,
    below_transforms,
    current_level,
    hollow,
    ignoring_subclasses,
    is_batched,
    is_ordinary,
    is_strided,
    layers,
    only_vmap,
    physical,
    rebatch,
    requires_grad,
    transformed,
    transforms,
    unbatch,
    untransformed,
    unwrapped,
    wrap,
    wrapper_of,
)
from hyperloss._torch.modes import (
    OperatorMode,
    ambient_state,
    default_device,
    enter,
    functions_are_watched,
    ignoring_function_modes,
    operators_are_watched,
    plain_torch,
    to_fx,
)
from hyperloss._torch.modules import (
    BOOKKEEPING,
    COMPILED_CALL,
    HOOK_TABLES,
    BatchNorm,
    RunningNorm,
    convolution_of,
    parametrizations_are_cached,
    pre_hooks,
    pruned_attribute,
    rename_parameter,
    renaming,
    scripts_unoptimized,
    wrapped_child,
)
from hyperloss._torch.operators import (
    ASSERT,
    DIFFERENTIABLE_SAMPLERS,
    MAKE_DUAL,
    NN,
    PACK_SEQUENCE,
    PAD_SEQUENCE,
    READ_SCALAR,
    SHAPE_QUERIES,
    VIEWS,
    WEIGHT_NORM,
    ZERO_TENSOR,
    decompositions,
    is_composite,
    is_mutating,
    onednn_linear,
)
