"""Each private torch API that the package leans on still does what is expected of it."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.func import grad, vmap
from torch.nn.utils import parametrize, prune
from torch.utils.checkpoint import CheckpointFunction, checkpoint
from torch.utils.flop_counter import FlopCounterMode

from hyperloss import _torch
from hyperloss._torch import normalization
from hyperloss._torch.autocast import autocast_operators
from hyperloss._torch.backends import without_cudnn_and_onednn
from hyperloss._torch.pytree import treat_as_dict

pytestmark = pytest.mark.cpu_only


def test_transform_stack():
    seen = []

    def look(x):
        seen.append((_torch.transforms(), _torch.current_level(), _torch.only_vmap()))
        return x.sum()

    vmap(look)(torch.ones(3, 2))
    vmap(grad(look))(torch.ones(3, 2))
    assert seen == [((("vmap", 3),), 1, True), ((("vmap", 3), ("grad", 1)), 2, False)]
    assert not _torch.transformed()
    with forward_ad.dual_level():
        assert _torch.transformed()


def test_batched_tensors():
    whole, shared = torch.randn(2, 3, requires_grad=True), torch.ones(1)

    def look(x):
        assert _torch.is_batched(x, 1)
        assert not _torch.is_batched(shared)
        assert _torch.requires_grad(x)
        assert _torch.unbatch(shared, 1) is None
        assert _torch.memory_key(x) == _torch.memory_key(whole.data[0])
        with _torch.untransformed():
            assert torch.rand(()).item() < 1  # vmap itself would refuse to draw.
        return _torch.rebatch(_torch.unbatch(x, 1).flip(0), 1)

    assert torch.equal(vmap(look, in_dims=1)(whole), whole.T.flip(0))


def test_pinned_keys_are_not_reused():
    pins, keys = [], set()
    for _ in range(20):
        tensor = torch.ones(4)
        pins.append(_torch.pin(tensor))
        keys.add(_torch.memory_key(tensor))
    assert len(keys) == 20


def test_may_overwrite_saved():
    seen, x = [], torch.ones((), requires_grad=True)
    y = x * 2
    y.register_hook(lambda g: seen.append(_torch.may_overwrite_saved(g)))
    y.backward(retain_graph=True)
    y.backward()
    assert seen == [False, True]


def test_module_tables():
    module = nn.Linear(2, 2)
    assert {"_forward_hooks", "_backward_hooks"} < set(_torch.HOOK_TABLES)
    assert hasattr(module, _torch.COMPILED_CALL)
    prune.identity(module, "bias")
    assert [_torch.pruned_attribute(h) for h in _torch.pre_hooks(module).values()] == ["bias"]
    with parametrize.cached():
        assert _torch.parametrizations_are_cached()
    assert getattr(torch.compile(module), _torch.wrapped_child(torch.compile(module))) is module


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpoint_is_bypassed_only_inside(reentrant):
    def calls():
        seen, x = [], torch.ones(2, requires_grad=True)
        checkpoint(lambda x: seen.append(1) or x.sin(), x, use_reentrant=reentrant).sum().backward()
        assert torch.equal(x.grad, x.cos())
        return len(seen)

    with _torch.bypassing():
        assert calls() == 1
    assert calls() == 2


def test_a_subclass_of_checkpoint_function_keeps_its_forward():
    class Scaled(CheckpointFunction):
        @staticmethod
        def forward(ctx, *args):
            return 100 * CheckpointFunction.forward(ctx, *args)

    x = torch.ones(1, requires_grad=True)
    with _torch.bypassing():
        inside = Scaled.apply(torch.neg, False, x)
    assert inside == Scaled.apply(torch.neg, False, x) == -100


def test_ordinary_tensors():
    found = []
    torch.vmap(lambda t: found.append(_torch.is_ordinary(t)) or t)(torch.ones(2))
    found += map(_torch.is_ordinary, (torch.ones(2), torch.ones(2).to_sparse()))
    assert found == [False, True, False]


def test_stepping_below_transforms():
    def inside(tensor):
        with _torch.below_transforms():
            assert not _torch.transformed()
        return tensor + _torch.current_level()

    assert torch.vmap(inside)(torch.zeros(2)).tolist() == [1, 1]


def test_a_hollow_tensor_has_a_shape():
    class Hollow(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *args: NotImplemented)

    with _torch.ignoring_subclasses():
        assert _torch.hollow(Hollow, (2**40, 3), torch.ones(1)).shape == (2**40, 3)


def test_wrappers_can_be_taken_off_and_put_back():
    def look(x):
        wrapper, inner = _torch.wrapper_of(x), _torch.unwrapped(x)
        assert (wrapper, inner.shape, _torch.wrapper_of(inner)) == ((1, 1), (2, 3), None)
        return _torch.wrap(inner, wrapper)

    whole = torch.randn(2, 3)
    assert torch.equal(vmap(look, in_dims=1)(whole), whole.T)


def test_what_is_known_of_operators():
    aten = torch.ops.aten
    assert _torch.is_mutating(aten.add_.Tensor) and not _torch.is_mutating(aten.add.Tensor)
    assert _torch.is_composite(aten.square.default) and not _torch.is_composite(aten.mm.default)
    x = torch.randn(5)
    torch.testing.assert_close(_torch.decompositions()[aten.mish.default](x), nn.Mish()(x))


def test_what_is_known_of_memory():
    tensor = torch.ones(3)
    assert _torch.view_base(tensor[1:]) is tensor
    assert _torch.owns_memory(tensor) and not _torch.owns_memory(torch.from_numpy(np.ones(3)))
    assert _torch.version(tensor) + 1 == _torch.version(tensor.add_(1))


def test_modes_are_noticed_and_can_be_left():
    with FlopCounterMode(display=False):
        assert _torch.operators_are_watched()
    assert not _torch.operators_are_watched()
    with torch.device("meta"):
        assert _torch.default_device() == torch.device("meta")
        with _torch.plain_torch():
            assert torch.ones(1).is_cpu
    before = _torch.ambient_state()
    with torch.no_grad():
        assert _torch.ambient_state() != before


def test_onednn_and_a_layers_convolution():
    a, b, layer = torch.randn(2, 3).float(), torch.randn(4, 3).float(), torch.nn.Conv1d(2, 1, 1)
    if torch.backends.mkldnn.is_available():
        torch.testing.assert_close(_torch.onednn_linear(a, b), a @ b.T)
    assert _torch.convolution_of(layer)(a.double(), *layer.parameters()).equal(layer(a.double()))


def test_what_is_known_of_subclasses():
    class Hollow(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *args: NotImplemented)

    tensor = torch.ones(1)
    assert _torch.wraps_tensors(_torch.hollow(Hollow, (1,), tensor))
    assert not _torch.wraps_tensors(nn.Parameter(tensor))
    setattr(tensor, _torch.IS_PARAMETER, True)
    assert isinstance(tensor, nn.Parameter)


def test_the_end_of_a_recomputation_is_recognised():
    def block(x):
        try:
            return x.sin()
        except Exception as error:
            seen.append(_torch.ends_recomputation(error))
            raise

    seen = []
    checkpoint(block, torch.ones((), requires_grad=True), use_reentrant=False).backward()
    assert seen == [True]


def test_who_holds_a_tensors_memory():
    tensor = torch.ones(2)
    assert _torch.is_sole_owner(tensor)
    view = tensor[0]
    assert not _torch.is_sole_owner(tensor)
    storage = tensor.untyped_storage()
    del tensor
    assert not _torch.is_unused(storage)
    del view
    assert _torch.is_unused(storage)


def test_autograd_nodes_are_numbered_in_order():
    earlier = torch.ones((), requires_grad=True).sin()
    now = _torch.next_sequence_number()
    assert (
        _torch.sequence_number(earlier.grad_fn)
        < now
        <= _torch.sequence_number(earlier.sin().grad_fn)
    )


def test_the_arguments_that_an_operator_writes_to():
    aten = torch.ops.aten
    assert _torch.written_arguments(aten.add_.Tensor, "ab", {}) == ["a"]
    assert _torch.written_arguments(aten.add.out, "ab", {"out": "c"}) == ["c"]
    assert _torch.written_arguments(aten.t.default, "a", {}) == []


def test_named_arguments_have_their_defaults():
    found = _torch.named_arguments(torch.ops.aten.add.Tensor, "ab", {})
    assert found == {"self": "a", "other": "b", "alpha": 1}


def test_the_checks_that_guards_are_made_of():
    class Plain:
        pass

    table, x = _torch.class_dict(Plain), torch.ones(2, 3)
    before, check, settings = (
        _torch.dict_version(table),
        _torch.tensor_guard([x, x + 1]),
        _torch.SettingsGuard(),
    )
    Plain.added = 1
    assert _torch.dict_version(table) != before
    assert check(x + 2, x)
    others = x, x.T, x.T.contiguous().T, x.half(), x.clone().requires_grad_(), x.to_sparse(), None
    assert not any(check(x, other) for other in others)
    assert settings.hold()
    for other in (
        torch.no_grad(),
        torch.inference_mode(),
        torch.autocast("cpu"),
        torch.device("meta"),
    ):
        with other:
            assert not settings.hold()
    empty = _torch.empty_on_cpu((2, 3), (3, 1), torch.int32)
    assert (empty.shape, empty.dtype, empty.is_contiguous()) == ((2, 3), torch.int32, True)


def test_operators_and_their_twins_in_place():
    aten = torch.ops.aten
    assert _torch.in_place_twin(aten.add.Tensor) is aten.add_.Tensor
    assert _torch.out_of_place_twin(aten.mul_.Scalar) is aten.mul.Scalar
    assert (
        _torch.in_place_twin(aten.cumsum.default)
        is _torch.out_of_place_twin(aten.copy_.default)
        is None
    )


def test_a_forward_hook_without_a_handle():
    layer = torch.nn.Identity()
    layer.register_forward_hook(lambda layer, args, y: 2 * y)
    _torch.add_forward_hook(layer, lambda layer, args, kwargs, y: y + 1, first=True)
    assert layer(1) == 4


def test_operators_below_autograd():
    x = torch.ones(2, 2, requires_grad=True)
    with torch.autocast("cpu"):
        view, product = _torch.call_below_autograd(lambda: (x.view(4), x.float().mm(x.float())))
    assert (_torch.view_base(view), product.grad_fn, product.dtype) == (None, None, torch.float32)


def test_copying_tensors_of_several_dtypes():
    sources = [torch.tensor([1.5]), torch.tensor([2**40 + 1]), torch.tensor([True])]
    destinations = [torch.zeros_like(source) for source in sources]
    _torch.copy_all(destinations, sources)
    assert [t.item() for t in destinations] == [1.5, 2**40 + 1, True]


def test_the_operators_that_autocast_handles():
    assert "softmax" in autocast_operators("cuda") - autocast_operators("cpu")
    assert not autocast_operators("meta")


def test_what_is_known_of_the_running_backward():
    seen, a, b = [], torch.ones((), requires_grad=True), torch.ones((), requires_grad=True)
    left, right = a.sin(), b.sin()
    product = left * right

    def look(_):
        assert normalization.running_node() is product.grad_fn
        needed = [_torch.will_execute(tensor.grad_fn) for tensor in (left, right)]
        seen.append((_torch.keeps_graph(), needed, _torch.backward_id()))

    product.grad_fn.register_prehook(look)
    one = torch.ones(())
    assert _torch.run_backward((product,), (one,), [a], True, False) == (a.cos() * right,)
    product.backward()
    assert [row[:2] for row in seen] == [(True, [True, False]), (False, [True, True])]
    assert _torch.backward_id() == -1 < seen[0][2] < seen[1][2]


@pytest.mark.parametrize(("norm", "axes"), [(nn.LayerNorm, 1), (nn.BatchNorm1d, None)])
def test_what_a_norms_node_has_saved(norm, axes):
    layer, x = norm(3), torch.randn(5, 3, requires_grad=True)
    output = layer(x)
    assert normalization.takes_statistics(output.grad_fn)
    saved = normalization.saved_by(output.grad_fn)
    assert saved.input is x and saved.weight is layer.weight and saved.rank == axes
    variance = x.var(1 if axes else 0, correction=0)
    torch.testing.assert_close(saved.invstd.flatten(), (variance + layer.eps).rsqrt())
    assert normalization.takes_statistics(layer.eval()(x).grad_fn) == bool(axes)


def test_switching_off_cudnn_and_onednn():
    with without_cudnn_and_onednn():
        assert not (torch.backends.cudnn.enabled or torch.backends.mkldnn.enabled)
    assert torch.backends.cudnn.enabled and torch.backends.mkldnn.enabled


def test_a_new_alias_is_not_wrapped():
    shared = torch.ones(2)

    def look(x):
        alias = _torch.new_alias(shared)
        assert alias is not shared and alias.data_ptr() == shared.data_ptr()
        return x

    grad(look)(torch.ones(()))


def test_the_attributes_that_torch_derives_from_parameters():
    pruned, normed = prune.identity(nn.Linear(2, 2), "bias"), nn.Linear(2, 2)
    assert _torch.derived_attributes(pruned) == {"bias"}
    assert _torch.derived_attributes(nn.utils.spectral_norm(normed)) == {"weight"}
    assert set() < _torch.derived_attributes(recurrent := nn.GRU(2, 2)) <= vars(recurrent).keys()


def test_custom_operators_are_told_from_torchs_own():
    library = torch.library.Library("test_internals", "FRAGMENT")
    library.define("twice(Tensor x) -> Tensor")
    custom, own = torch.ops.test_internals.twice, torch.ops.aten.sin
    functions = custom, custom.default, own, own.default, torch.sin
    assert [_torch.is_custom_operator(f) for f in functions] == [True, True, False, False, False]


def test_a_subclass_of_dict_can_pass_through_a_transform():
    class Named(dict):
        pass

    treat_as_dict(Named)
    assert grad(lambda named: 3 * named["x"])(Named(x=torch.ones(()))) == {"x": 3}
