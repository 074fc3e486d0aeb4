"""A case for every layer class in `torch.nn`."""

from functools import partial

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import hyperloss as hl
from tests.conformance.case import Behind, Case, K
from tests.helpers import Lambda

CASES = []

NOT_LAYERS = {
    "Module": "the base class",
    "Container": "a deprecated base class",
    "DataParallel": "a wrapper, whose names differ; see engine/test_module_safety.py",
    "RNNBase": "abstract; RNN, GRU and LSTM are covered",
    "RNNCellBase": "abstract; its three cells are covered",
}

SHAPES = {1: (2, 4, 6), 2: (2, 4, 6, 5), 3: (2, 4, 4, 5, 4)}


def add(family, make, shape, *more, name=None, prepare=None, modes=(True,), **options):
    """The layer behind a per-set scale and shift. `more` makes its other arguments."""
    name = name or "-".join(
        [getattr(make, "func", make).__name__, *map(str, getattr(make, "keywords", {}).values())]
    )
    for train in modes:
        CASES.append(
            Case(
                family,
                name,
                lambda: Behind(make(), shape[-1], prepare),
                lambda: (torch.randn(shape), *(extra() for extra in more)),
                train=train,
                **options,
            )
        )


def layer(name, *args, **kwargs):
    return partial(getattr(nn, name), *args, **kwargs)


def normal(*shape):
    return lambda: torch.randn(shape)


def uniform(*shape):
    return lambda: torch.rand(shape)


def integers(high, *shape):
    return lambda: torch.randint(high, shape)


def signs(*shape):
    return lambda: torch.randint(2, shape) * 2.0 - 1


def initialised(make, shape):
    def build():
        module = make()
        module(torch.randn(shape))
        return module

    build.__name__ = make.func.__name__
    return build


BOTH = (True, False)

family = "Linear layers and containers"
add(family, layer("Identity"), (2, 3))
for shape in [(3,), (2, 3), (2, 5, 3)]:
    for bias in BOTH:
        add(family, layer("Linear", 3, 4, bias), shape, name=f"Linear-{len(shape)}d-{bias}")
        CASES.append(
            Case(
                family,
                f"Linear-shared-{len(shape)}d-{bias}",
                layer("Linear", 3, 4, bias),
                lambda shape=shape: (torch.randn(shape),),
            )
        )
add(family, initialised(layer("LazyLinear", 4), (2, 3)), (2, 3))
add(family, layer("Bilinear", 3, 4, 2), (5, 2, 3), normal(5, 2, 4))
add(family, layer("Flatten"), (2, 3, 4))
add(family, layer("Unflatten", 1, (2, 2)), (2, 4, 3))
add(family, layer("CosineSimilarity"), (2, 3), normal(2, 3))
add(family, layer("PairwiseDistance"), (2, 3), normal(2, 3))
add(family, lambda: nn.Sequential(nn.Linear(3, 2), nn.Tanh()), (2, 3), name="Sequential")
add(
    family,
    lambda: Lambda(
        lambda m, x: m.by_name["b"](m.listed[0](x)) * m.gains[0] + m.shifts["a"],
        listed=nn.ModuleList([nn.Linear(3, 3)]),
        by_name=nn.ModuleDict({"b": nn.Linear(3, 3)}),
        gains=nn.ParameterList([torch.randn(3)]),
        shifts=nn.ParameterDict({"a": torch.randn(3)}),
    ),
    (2, 3),
    name="containers",
)

family = "Activations"
IN_PLACE = [
    "CELU",
    "ELU",
    "Hardswish",
    "Hardtanh",
    "LeakyReLU",
    "Mish",
    "ReLU",
    "ReLU6",
    "SELU",
    "SiLU",
]
for name in [
    *IN_PLACE,
    "GELU",
    "Hardshrink",
    "LogSigmoid",
    "Sigmoid",
    "Softplus",
    "Softshrink",
    "Softsign",
    "Tanh",
    "Tanhshrink",
    "GLU",
    "Softmax2d",
]:
    add(family, layer(name), (2, 3, 4))
for name in IN_PLACE:
    add(family, layer(name, inplace=True), (2, 3, 4))
for name in ("Softmax", "Softmin", "LogSoftmax"):
    add(family, layer(name, dim=1), (2, 3, 4))
for inplace in BOTH:
    # torch takes the slope of Hardsigmoid in float32.
    add(family, layer("Hardsigmoid", inplace=inplace), (2, 3, 4), twice=False, tolerance=1e-6)
    add(family, layer("Threshold", 0.1, 2.0, inplace=inplace), (2, 3, 4))
    add(family, layer("RReLU", inplace=inplace), (2, 3, 4), modes=[False])
add(family, layer("PReLU", num_parameters=3), (2, 3, 4))
add(family, layer("PReLU"), (2, 3, 4))

family = "Convolutions"
for rank, shape in SHAPES.items():
    for kind in ("Conv", "ConvTranspose"):
        add(family, layer(f"{kind}{rank}d", 4, 3, 2), shape)
        add(family, layer(f"{kind}{rank}d", 4, 6, 2, stride=2, padding=1, groups=2), shape)
        add(family, initialised(layer(f"Lazy{kind}{rank}d", 3, 2), shape), shape)
for options in (
    {},
    {"groups": 2, "bias": False},
    {"groups": 4, "padding": "same", "dilation": 2},
    {"padding": 1, "padding_mode": "reflect"},
):
    name = f"Conv2d-shared-{'-'.join(options)}"
    CASES.append(
        Case(family, name, layer("Conv2d", 4, 4, 3, **options), lambda: (torch.randn(SHAPES[2]),))
    )
add(family, layer("Conv2d", 4, 3, 2), SHAPES[2][1:], name="Conv2d-one-image")
add(family, layer("Unfold", 2), SHAPES[2])
add(family, layer("Fold", (3, 3), 2), (2, 8, 4))

family = "Pooling, padding and resampling"
for rank, shape in SHAPES.items():
    for kind in ("AvgPool", "MaxPool", "AdaptiveAvgPool", "AdaptiveMaxPool"):
        add(family, layer(f"{kind}{rank}d", 2), shape)
    add(family, layer(f"LPPool{rank}d", 2, 2), shape)
    add(
        family,
        lambda rank=rank: Lambda(
            lambda m, x: m.up(*m.down(x)),
            down=getattr(nn, f"MaxPool{rank}d")(2, return_indices=True),
            up=getattr(nn, f"MaxUnpool{rank}d")(2),
        ),
        (2, 3, *[4] * rank),
        name=f"MaxUnpool{rank}d",
    )
    for kind in ("CircularPad", "ReflectionPad", "ReplicationPad", "ZeroPad"):
        add(family, layer(f"{kind}{rank}d", 1), shape)
    add(family, layer(f"ConstantPad{rank}d", 1, 0.5), shape)
for rank in (2, 3):
    add(
        family,
        lambda rank=rank: getattr(nn, f"FractionalMaxPool{rank}d")(
            2, output_size=2, _random_samples=torch.rand(2, 4, rank)
        ),
        SHAPES[rank],
        name=f"FractionalMaxPool{rank}d-fixed",
    )
add(family, layer("MaxPool2d", 3, stride=2, padding=1, ceil_mode=True), SHAPES[2])
for mode, rank in [("nearest", 1), ("linear", 1), ("bicubic", 2), ("trilinear", 3)]:
    add(family, layer("Upsample", scale_factor=2, mode=mode), SHAPES[rank])
add(family, layer("UpsamplingBilinear2d", scale_factor=2), SHAPES[2])
add(family, layer("UpsamplingNearest2d", scale_factor=2), SHAPES[2])
add(family, layer("PixelShuffle", 2), SHAPES[2])
add(family, layer("PixelUnshuffle", 2), (2, 1, 4, 4))
add(family, layer("ChannelShuffle", 2), SHAPES[2])

family = "Normalisation"
for rank, shape in SHAPES.items():
    for kind in ("BatchNorm", "InstanceNorm"):
        tracked = {"affine": True, "track_running_stats": True}
        add(family, layer(f"{kind}{rank}d", 4, **tracked), shape, modes=BOTH)
        add(family, initialised(layer(f"Lazy{kind}{rank}d", **tracked), shape), shape, modes=BOTH)
    add(family, layer(f"InstanceNorm{rank}d", 4), shape)
add(family, layer("BatchNorm1d", 4, momentum=None), (5, 4), modes=BOTH)
add(family, layer("BatchNorm1d", 4, track_running_stats=False), (5, 4), modes=BOTH)
add(family, layer("BatchNorm2d", 4, affine=False, momentum=0.3), SHAPES[2])
add(family, layer("SyncBatchNorm", 4), SHAPES[2], modes=BOTH)
add(family, layer("GroupNorm", 2, 4), SHAPES[1], name="GroupNorm-1d")
add(family, layer("GroupNorm", 2, 4), SHAPES[2])
add(family, layer("GroupNorm", 2, 4, affine=False), SHAPES[2])
add(family, layer("LayerNorm", 6), SHAPES[1])
add(family, layer("LayerNorm", (4, 6), bias=False), SHAPES[1])
add(family, layer("RMSNorm", 6), SHAPES[1])
add(family, layer("LocalResponseNorm", 2, alpha=0.5), SHAPES[2])
add(family, layer("InstanceNorm2d", 4, affine=True), SHAPES[2])
add(family, layer("BatchNorm2d", 4, track_running_stats=False), SHAPES[2])
for name, args in [("BatchNorm2d", (4,)), ("GroupNorm", (2, 4)), ("LayerNorm", (5,))]:
    CASES.append(
        Case(family, f"{name}-first", layer(name, *args), lambda: (torch.randn(SHAPES[2]),))
    )

family = "Recurrent layers"


def packed(model, x):
    lengths = torch.tensor([2, 5, 3])
    data = x * model.gain + model.shift
    output, state = model.layer(pack_padded_sequence(data, lengths, enforce_sorted=False))
    return pad_packed_sequence(output)[0], state


for name in ("RNN", "GRU", "LSTM"):
    deep = layer(name, 2, 4, num_layers=2, bidirectional=True)
    add(family, layer(name, 2, 4), (5, 3, 2))
    add(family, layer(name, 2, 4, batch_first=True, bias=False), (3, 5, 2))
    add(family, layer(name, 2, 4), (5, 2), name=f"{name}-one-sequence")
    add(family, deep, (3, 5, 2))
    add(family, deep, (5, 3, 2), name=f"{name}-packed", call=packed)
    add(family, layer(name, 2, 4, num_layers=2, dropout=0.5), (3, 5, 2), modes=[False])
    add(family, layer(f"{name}Cell", 2, 4), (3, 2))
    add(family, layer(f"{name}Cell", 2, 4, bias=False), (2,))
    CASES.append(Case(family, f"{name}-shared", layer(name, 2, 4), lambda: (torch.randn(5, 3, 2),)))
add(family, layer("RNN", 2, 4, nonlinearity="relu"), (5, 3, 2), normal(1, 3, 4))
add(family, layer("RNNCell", 2, 4, nonlinearity="relu"), (3, 2), normal(3, 4))
add(
    family, layer("GRU", 2, 4), (5, 3, 2), lambda: hl.PerSet(torch.randn(K, 1, 3, 4)), name="GRU-h0"
)
add(family, layer("LSTM", 2, 4, num_layers=2, bidirectional=True, proj_size=3), (3, 5, 2))
add(family, layer("LSTM", 2, 4, bias=False, proj_size=2), (5, 3, 2))

family = "Attention and Transformers"


def padding(*lead):
    mask = torch.rand(*lead, 2, 5) < 0.4
    mask[..., 0] = False
    return mask


def causal():
    return torch.ones(5, 5, dtype=torch.bool).triu(1)


def attend(model, x, mask, **options):
    h = x * model.gain + model.shift
    return model.layer(h, h, h, key_padding_mask=mask, **options)


heads = layer("MultiheadAttention", 4, 2, batch_first=True)
for weights in BOTH:
    for label, mask in [("shared", padding), ("per-set", lambda: hl.PerSet(padding(K)))]:
        call = partial(attend, need_weights=weights, attn_mask=causal())
        name = f"MultiheadAttention-{label}-{weights}"
        add(family, heads, (2, 5, 4), mask, name=name, call=call, modes=BOTH)
cross = layer("MultiheadAttention", 4, 2, kdim=3, vdim=5, add_bias_kv=True, add_zero_attn=True)
add(family, cross, (5, 2, 4), normal(3, 2, 3), normal(3, 2, 5), modes=BOTH)

options = {"dim_feedforward": 6, "dropout": 0.0, "batch_first": True}
encoder = partial(nn.TransformerEncoderLayer, 4, 2, **options)
decoder = partial(nn.TransformerDecoderLayer, 4, 2, norm_first=True, activation="gelu", **options)
add(family, encoder, (2, 5, 4), causal, padding, name="TransformerEncoderLayer", modes=BOTH)
add(family, decoder, (2, 5, 4), normal(2, 3, 4), causal, name="TransformerDecoderLayer", modes=BOTH)
add(
    family,
    lambda: nn.TransformerEncoder(encoder(), 1),
    (2, 5, 4),
    lambda: hl.PerSet(torch.stack([causal(), causal().T, causal()])),
    name="TransformerEncoder-per-set-mask",
    modes=BOTH,
)
add(
    family,
    lambda: nn.TransformerEncoder(encoder(), 2),
    (2, 5, 4),
    lambda: None,
    padding,
    name="TransformerEncoder-padded",
    modes=BOTH,
)
add(
    family,
    lambda: nn.TransformerDecoder(decoder(), 1, nn.LayerNorm(4)),
    (2, 5, 4),
    normal(2, 3, 4),
    name="TransformerDecoder",
)
add(
    family,
    partial(nn.Transformer, 4, 2, 1, 1, activation="gelu", **options),
    (2, 5, 4),
    normal(2, 3, 4),
    name="Transformer",
    modes=BOTH,
)

family = "Embeddings"


def add_lookup(make, *inputs, name=None, **options):
    name = name or "-".join([make.func.__name__, *(f"{k}={v}" for k, v in make.keywords.items())])
    for label, lead in [("shared", ()), ("per-set", (K,))]:

        def arguments(lead=lead):
            ids = torch.randint(5, (*lead, *inputs[0]))
            return hl.PerSet(ids) if lead else ids, *(extra() for extra in inputs[1:])

        CASES.append(Case(family, f"{name}-{label}", make, arguments, **options))


add_lookup(layer("Embedding", 5, 3), (2, 6))
add_lookup(layer("Embedding", 5, 3, sparse=True), (2, 6), twice=False)
add_lookup(layer("Embedding", 5, 3, padding_idx=1), (2, 6), smooth=False)
add_lookup(
    layer("Embedding", 5, 3, scale_grad_by_freq=True), (2, 6), smooth=False, transforms=False
)
add_lookup(layer("Embedding", 5, 3, max_norm=1.0), (2, 3), smooth=False)
for mode in ("sum", "mean", "max"):
    offsets = partial(torch.tensor, [0, 2, 2, 7])
    add_lookup(layer("EmbeddingBag", 5, 3, mode=mode), (2, 4), twice=False)
    add_lookup(layer("EmbeddingBag", 5, 3, mode=mode, padding_idx=1), (9,), offsets, twice=False)
last = layer("EmbeddingBag", 5, 3, mode="sum", include_last_offset=True, sparse=True)
add_lookup(last, (7,), offsets, normal(7), twice=False)

family = "Losses"
for name in ("L1Loss", "MSELoss", "HuberLoss", "SmoothL1Loss"):
    add(family, layer(name), (4, 3), normal(4, 3))
for name in ("SoftMarginLoss", "HingeEmbeddingLoss"):
    add(family, layer(name), (4, 3), signs(4, 3))
for name in ("BCEWithLogitsLoss", "MultiLabelSoftMarginLoss", "PoissonNLLLoss"):
    add(family, layer(name), (4, 3), uniform(4, 3))
for name in ("CrossEntropyLoss", "NLLLoss"):
    add(family, layer(name), (4, 3), integers(3, 4))
    add(family, layer(name, ignore_index=1), (6, 3), lambda: hl.PerSet(torch.randint(3, (K, 6))))
add(family, layer("CrossEntropyLoss", label_smoothing=0.1), (4, 3), integers(3, 4))
add(family, layer("CrossEntropyLoss"), (4, 3), uniform(4, 3), name="CrossEntropyLoss-soft")
add(family, layer("NLLLoss2d"), SHAPES[2], integers(4, 2, 6, 5))
add(family, layer("BCELoss"), (4, 3), uniform(4, 3), prepare=torch.sigmoid)
add(family, layer("KLDivLoss", reduction="batchmean"), (4, 3), uniform(4, 3))
add(family, layer("CosineEmbeddingLoss"), (4, 3), normal(4, 3), signs(4))
add(family, layer("MarginRankingLoss"), (4,), normal(4), signs(4))
for name in ("TripletMarginLoss", "TripletMarginWithDistanceLoss"):
    add(family, layer(name), (4, 3), normal(4, 3), normal(4, 3))
add(
    family,
    layer("GaussianNLLLoss"),
    (4, 3),
    normal(4, 3),
    call=lambda model, x, y: model(x, y, model.gain.exp().expand(4, 3)),
)
for power in (1, 2):
    weighted = partial(nn.MultiMarginLoss, p=power, weight=torch.tensor([1, 2, 0.5]).double())
    add(family, weighted, (4, 3), integers(3, 4), name=f"MultiMarginLoss-{power}", twice=False)
labels = partial(torch.tensor, [[2, 0, -1, 1], [1, -1, 0, 0], [-1, 0, 0, 0], [0, 1, 2, 3]])
add(family, layer("MultiLabelMarginLoss"), (4, 4), labels, twice=False)
if hasattr(nn, "LinearCrossEntropyLoss"):
    add(family, layer("LinearCrossEntropyLoss", 3, 5), (4, 3), integers(5, 4))
add(
    family,
    layer("AdaptiveLogSoftmaxWithLoss", 8, 6, [2, 4], div_value=2.0),
    (6, 8),
    lambda: torch.arange(6),
)
add(
    family,
    layer("CTCLoss"),
    (6, 2, 4),
    lambda: torch.tensor([[1, 1, 2], [3, 2, 0]]),
    lambda: (6, 5),
    lambda: (3, 2),
    prepare=partial(torch.log_softmax, dim=-1),
    second=False,
    transforms=False,
)

family = "Dropout and random operations"
for name, shape in [
    ("Dropout", (4, 5)),
    ("AlphaDropout", (4, 5)),
    ("FeatureAlphaDropout", SHAPES[2]),
    *((f"Dropout{rank}d", shape) for rank, shape in SHAPES.items()),
]:
    add(family, layer(name, p=0.3), shape, random=True)
    add(family, layer(name, p=0.3), shape, modes=[False])
add(family, layer("Dropout", inplace=True), (4, 5), random=True)
add(family, layer("RReLU"), (4, 5), random=True)
add(family, layer("FractionalMaxPool2d", 2, output_size=3), SHAPES[2], random=True)
add(family, layer("FractionalMaxPool3d", 2, output_size=3), (1, 2, 7, 7, 7), random=True)
add(family, layer("LSTM", 2, 4, num_layers=3, dropout=0.4), (3, 5, 2), random=True)
add(family, layer("TransformerEncoderLayer", 4, 2, 6, dropout=0.2), (5, 2, 4), random=True)

add(
    "Code that cannot be batched",
    layer("CrossMapLRN2d", 3, alpha=0.5),
    SHAPES[2],
    batches=False,
    transforms=False,
    second=False,
    smooth=False,
)
