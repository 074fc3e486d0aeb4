import itertools
import os
import zlib
from functools import partial
from pathlib import Path

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import hyperloss as hl
from hyperloss._io import packing, storage
from hyperloss.pruning import (
    apply_mask,
    find_mask,
    load_mask,
    load_pruned,
    make_permanent,
    save_mask,
    save_pruned,
)
from tests.helpers import close, mlp, mse, regression_batches, snapshot

MASK = {
    "2.weight": torch.tensor([[True, False, False, True], [False, True, False, False]]),
    "0.weight": torch.tensor([[1.0], [0.0], [0.5], [1.0]], dtype=torch.float32),
}


def test_format_version_1_still_opens():
    mask = load_mask(Path(__file__).with_name("mask-v1.safetensors"), mlp())
    assert list(mask) == list(MASK)
    close(mask, MASK)


def plain_numbers():
    """Tensors that are stored whole, as bits alone, and as bits with values."""
    kept = torch.arange(1000).view(20, 50).square() % 31 == 1
    return {"small": torch.tensor([0.5]), "kept": kept, "scaled": kept * torch.arange(50.0)}


def test_packed_files_still_open():
    close(load_mask(Path(__file__).with_name("mask-v2.safetensors")), plain_numbers())
    expected = plain_numbers() | {"tied": plain_numbers()["scaled"]}
    close(load_pruned(Path(__file__).with_name("pruned-v1.safetensors")), expected)


@given(
    st.lists(st.integers(0, 13), max_size=3),
    st.sampled_from([torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float32]),
    st.sampled_from([0, 0.05, 0.5, 1]),
    st.sampled_from([1, 3]),
)
def test_packing_is_exact(shape, dtype, density, largest):
    tensor = ((torch.rand(shape) < density) * torch.randint(1, largest + 1, shape)).to(dtype)
    close(packing.unpacked(packing.packed({"a/b": tensor}), "file"), {"a/b": tensor.cpu()})


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_a_mask_takes_a_bit_for_each_entry(dtype, tmp_path):
    save_mask({"weight": (torch.rand(400, 1000) < 0.5).to(dtype)}, tmp_path / "mask")
    assert 50_000 < (tmp_path / "mask").stat().st_size < 50_600


@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("bits", lambda t: t[:-1]),
        ("bits", lambda t: t.flip(0)),
        ("shape", lambda t: t * 10**9),
        ("shape", lambda t: -t.prod()[None]),
        ("values", lambda t: t[1:]),
    ],
)
def test_parts_that_do_not_fit_are_refused(part, change, tmp_path):
    stored = packing.packed(plain_numbers())
    stored[f"scaled/{part}"] = change(stored[f"scaled/{part}"])
    storage.save(stored, tmp_path / "mask", "mask", 2)
    with pytest.raises(ValueError, match="damaged: 'scaled' cannot be unpacked"):
        load_mask(tmp_path / "mask")


@pytest.mark.parametrize("kind", ["mask", "pruned", "sets"])
def test_every_flipped_bit_is_refused(kind, tmp_path):
    module, path = nn.Linear(2, 1, bias=False), tmp_path / "file"
    load = {"mask": load_mask, "pruned": load_pruned}.get(kind)
    if kind == "sets":
        hl.save_sets(target := hl.Target(module), hl.stack([module]), path)
        load = partial(hl.load_sets, target=target)
    elif kind == "mask":
        save_mask(dict(module.named_parameters()), path)
    else:
        save_pruned(module, path)
    close(load(path)["weight"].cpu().view(1, 2), module.weight.cpu())
    whole = path.read_bytes()
    for place, bit in itertools.product(range(len(whole)), range(8)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << bit]) + whole[place + 1 :])
        with pytest.raises(ValueError, match=r"damaged|not a hyperloss|format version"):
            load(path)


@pytest.mark.parametrize(("old", "new"), [(b"[4,1]", b"[1,4]"), (b'"F32"', b'"I32"')])
def test_a_header_that_still_fits_its_data_is_noticed(old, new, tmp_path):
    save_mask(MASK, path := tmp_path / "mask")
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(ValueError, match="do not match its checksum"):
        load_mask(path)


def test_a_changed_search_checkpoint_is_refused(tmp_path):
    module, path = mlp(), tmp_path / "search"
    find = partial(find_mask, module, None, None, 0.5, "magnitude", rounds=2, checkpoint_path=path)
    find()
    whole = path.read_bytes()
    path.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    with pytest.raises(ValueError, match="do not match its checksum"):
        find()


@pytest.mark.parametrize("module", [None, nn.Linear(3, 3, bias=False)])
@pytest.mark.parametrize("shape", [[2**15, 2**15], [2**40, 2**40], [-1, 3]])
@pytest.mark.parametrize(("kind", "load"), [("mask", load_mask), ("pruned", load_pruned)])
def test_an_absurd_shape_is_never_unpacked(kind, load, shape, module, tmp_path, monkeypatch):
    stored = packing.packed({"weight": torch.zeros(100, 100)})
    stored["weight/shape"] = torch.tensor(shape)
    storage.save(stored, tmp_path / "file", kind, 2 if kind == "mask" else 1)
    monkeypatch.setattr(zlib, "decompressobj", lambda: pytest.fail("It was unpacked."))
    with pytest.raises(ValueError, match=r"claims to unpack|does not fit|damaged"):
        load(tmp_path / "file", module)


def test_a_module_vouches_for_a_vast_file(tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "_ANY_SIZE", 0)
    module, path = nn.Linear(1000, 1000, bias=False), tmp_path / "file"
    nn.init.zeros_(module.weight)
    for save, load, value in (
        (save_mask, load_mask, module.state_dict()),
        (save_pruned, load_pruned, module),
    ):
        save(value, path)
        with pytest.raises(ValueError, match="pass the `module`"):
            load(path)
        close(load(path, module)["weight"].cpu(), module.weight.cpu())
    with pytest.raises(ValueError, match="lacks 'bias'"):
        load_pruned(path, nn.Linear(1000, 1000))


def two_layers(width):
    return nn.Sequential(nn.Linear(3, width), nn.Tanh(), nn.Linear(width, 2))


@pytest.mark.parametrize("pattern", ["global", "units", "by hand"])
def test_the_mask_of_a_narrower_model_is_refused(pattern, tmp_path):
    narrow, wide, batches = two_layers(4), two_layers(8), regression_batches(1)
    if pattern == "by hand":
        mask = {name: p > 0 for name, p in narrow.named_parameters()}
    else:
        mask = find_mask(narrow, None, None, 0.5, "magnitude", pattern=pattern, select="0")
    save_mask(mask, path := tmp_path / "mask")
    close(load_mask(path, narrow), mask)
    torch.save(mask, tmp_path / "pickle")
    before = snapshot(wide)
    for use in (
        lambda: load_mask(path, wide),
        lambda: apply_mask(wide, mask),
        lambda: apply_mask(wide, load_mask(path)),
        lambda: apply_mask(wide, load_mask(path, narrow)),
        lambda: apply_mask(wide, torch.load(tmp_path / "pickle")),
        lambda: hl.resize(wide, batches[0][0], mask=mask),
        lambda: hl.pruning.score_masks(wide, [mask, mask], mse, batches),
    ):
        with pytest.raises(ValueError, match=r"found for another model|for a narrower model"):
            use()
    assert snapshot(wide) == before


@pytest.mark.parametrize(
    "shapes", [[(4, 3), (1, 8)], [(2, 1), (1, 2)], [(2, 3), (2, 8)], [(4, 1), (2, 4)]], ids=str
)
def test_blocks_are_not_taken_for_a_narrower_model(shapes, tmp_path):
    module = two_layers(8)
    mask = {f"{2 * i}.weight": torch.rand(shape) < 0.5 for i, shape in enumerate(shapes)}
    save_mask(mask, tmp_path / "mask")
    apply_mask(module, load_mask(tmp_path / "mask", module))
    for layer, kept in zip(module[::2], mask.values(), strict=True):
        block = torch.ones([n // m for n, m in zip(layer.weight.shape, kept.shape, strict=True)])
        close(layer.weight_mask, torch.kron(kept.double(), block))


def test_format_version_3_knows_which_masks_have_no_blocks():
    mask = load_mask(Path(__file__).with_name("mask-v3.safetensors"), mlp())
    close(mask, MASK)
    apply_mask(two_layers(8), {"0.weight": mask["0.weight"]})
    with pytest.raises(ValueError, match="found for another model"):
        apply_mask(two_layers(8), {"2.weight": mask["2.weight"]})


def test_odd_state_dicts(tmp_path):
    module, path = nn.Module(), tmp_path / "model"
    counts = torch.eye(50).mul(7).to(torch.uint16)
    odd = {
        "a_orig": torch.ones(3),
        "a_mask": torch.zeros(3),
        "counts": counts,
        "none": torch.ones(0),
    }
    for name, value in odd.items():
        module.register_buffer(name, value)
    save_pruned(module, path)
    assert {n: t.tolist() for n, t in load_pruned(path).items()} == {
        n: t.tolist() for n, t in odd.items()
    }
    for value, message in (
        (torch.eye(2).to_sparse(), "Only dense"),
        (torch.ones(2) * 1j, "complex128"),
    ):
        module.none = value
        with pytest.raises(TypeError, match=message):
            save_pruned(module, path)


def tied_network():
    module = nn.Sequential(nn.Linear(300, 300), nn.BatchNorm1d(300), nn.Linear(300, 300)).float()
    module[2].weight = module[0].weight
    return module


@pytest.mark.parametrize("sparsity", [0.5, 0.9, 0.999])
@pytest.mark.parametrize("permanent", [False, True])
def test_a_pruned_model_takes_the_room_of_what_it_keeps(sparsity, permanent, tmp_path):
    module, x = tied_network(), torch.randn(8, 300).float()
    apply_mask(module, find_mask(module, None, None, sparsity, "random"))(x)
    before = snapshot(make_permanent(module) if permanent else module)
    save_pruned(module, tmp_path / "model")
    assert snapshot(module) == before
    kept, others = round(90_000 * (1 - sparsity)), 6 * 300 * 4 + 2000
    assert (tmp_path / "model").stat().st_size < 4 * kept + min(90_000 / 8, 3 * kept) + others
    fresh = tied_network()
    fresh.load_state_dict(load_pruned(tmp_path / "model"))
    assert torch.equal(fresh.eval()(x), module.eval()(x))


def test_round_trip_of_views_and_odd_paths(tmp_path):
    base = torch.rand(4, 4) < 0.5
    mask = {"b": base.T, "a": base, "größe": base[0].expand(3, 4)}
    save_mask(mask, str(tmp_path / "a mask é"))
    loaded = load_mask(tmp_path / "a mask é")
    save_mask(MASK, tmp_path / "a mask é")
    assert list(loaded) == list(mask)
    close(loaded, mask)


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "mask.safetensors"
    save_mask(MASK, path)

    def full(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        save_mask({"other": torch.ones(2)}, path)
    close(load_mask(path), MASK)
    assert list(tmp_path.iterdir()) == [path]


def test_permissions_are_kept_and_new_files_follow_the_umask(tmp_path):
    path, plain = tmp_path / "mask.safetensors", tmp_path / "plain"
    save_mask(MASK, path)
    plain.touch()
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(0o640)
    save_mask(MASK, path)
    assert path.stat().st_mode & 0o777 == 0o640


def test_what_is_not_a_writable_regular_file_is_refused(tmp_path, monkeypatch):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(OSError, match="not a regular file"):
        save_mask(MASK, pipe)
    assert pipe.is_fifo()
    save_mask(MASK, path := tmp_path / "mask")
    monkeypatch.setattr(os, "access", lambda *_: False)  # The superuser may write anything.
    with pytest.raises(PermissionError, match="it is read-only"):
        save_mask(MASK, path)


def test_a_save_clears_away_an_unfinished_one(tmp_path):
    """That of a process which was killed, or which is still writing and has been overtaken."""
    path = tmp_path / "mask"
    with storage.replacing(path) as unfinished:
        unfinished.write_text("half")
        save_mask(MASK, tmp_path / "other")
        assert unfinished.exists()
        save_mask(MASK, path)
        assert sorted(tmp_path.iterdir()) == [path, tmp_path / "other"]
    close(load_mask(path), MASK)


def test_every_truncation_is_refused(tmp_path):
    path = tmp_path / "mask.safetensors"
    save_mask(MASK, path)
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=r"mask\.safetensors is truncated"):
            load_mask(path)


def test_other_files_are_refused(tmp_path):
    path = tmp_path / "file"
    with pytest.raises(FileNotFoundError):
        load_mask(path)
    torch.save(MASK, path)
    with pytest.raises(ValueError, match="pickles"):
        load_mask(path)
    safetensors.torch.save_file(MASK, path)
    with pytest.raises(ValueError, match="not a hyperloss mask"):
        load_mask(path)
    safetensors.torch.save_file(MASK, path, {"format": "hyperloss.mask", "version": "9"})
    with pytest.raises(ValueError, match=r"version 9.*Upgrade"):
        load_mask(path)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (nn.Linear(3, 4), "no parameter or buffer"),
        (nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 5)), r"'2\.weight' has shape"),
    ],
)
def test_a_mask_for_another_model_is_refused(tmp_path, module, message):
    save_mask(MASK, tmp_path / "mask")
    with pytest.raises(ValueError, match=f"does not fit.*{message}"):
        load_mask(tmp_path / "mask", module)


def test_bad_arguments_to_save(tmp_path):
    with pytest.raises(TypeError, match="dict of name to tensor"):
        save_mask(tmp_path / "mask", MASK)
    with pytest.raises(FileNotFoundError, match="folder does not exist"):
        save_mask(MASK, tmp_path / "missing" / "mask")


def test_a_path_that_ends_in_a_slash_is_a_folder(tmp_path):
    with pytest.raises(IsADirectoryError):
        save_mask(MASK, f"{tmp_path}/new/")
    assert not any(tmp_path.iterdir())


@pytest.mark.skipif(os.geteuid() != 0, reason="Only the superuser can give a file away.")
def test_the_owner_is_kept(tmp_path):
    save_mask(MASK, path := tmp_path / "mask")
    os.chown(path, 1234, 5678)
    save_mask(MASK, path)
    assert (path.stat().st_uid, path.stat().st_gid) == (1234, 5678)
