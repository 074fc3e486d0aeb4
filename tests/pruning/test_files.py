import os
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

from hyperloss._io import storage
from hyperloss.pruning import load_mask, save_mask
from tests.helpers import close, mlp

MASK = {
    "2.weight": torch.tensor([[True, False, False, True], [False, True, False, False]]),
    "0.weight": torch.tensor([[1.0], [0.0], [0.5], [1.0]], dtype=torch.float32),
}


def test_format_version_1_still_opens():
    mask = load_mask(Path(__file__).with_name("mask-v1.safetensors"), mlp())
    assert list(mask) == list(MASK)
    close(mask, MASK)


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
    safetensors.torch.save_file(MASK, path, {"format": "hyperloss.mask", "version": "2"})
    with pytest.raises(ValueError, match=r"version 2.*Upgrade"):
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
