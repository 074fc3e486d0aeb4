"""Fashion-MNIST (Xiao, Rasul and Vollgraf 2017, Zalando Research, MIT licence), as tensors."""

import gzip
import hashlib
import urllib.request
from pathlib import Path

import torch

URL = "https://github.com/zalandoresearch/fashion-mnist/raw/master/data/fashion/"
DEBIAN_DIR = Path("/usr/share/datasets/fashion-mnist")  # apt install dataset-fashion-mnist
CACHE_DIR = Path.home() / ".cache" / "hyperloss" / "fashion-mnist"

# Of the uncompressed contents, so that a copy which was compressed again still passes.
SHA256 = {
    "train-images-idx3-ubyte": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1-ubyte": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    "t10k-images-idx3-ubyte": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1-ubyte": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
}


def load(data_dir=None, device="cpu"):
    """(train images, labels), (test images, labels). Images are `[N, 1, 28, 28]`, standardised.

    The files come from `data_dir` if given, else from Debian's package, else from a download.
    """
    if data_dir is None:
        data_dir = DEBIAN_DIR if DEBIAN_DIR.is_dir() else _download(CACHE_DIR)
    train_x, train_y, test_x, test_y = (_read(Path(data_dir), name).to(device) for name in SHA256)
    train_x, test_x = (x[16:].view(-1, 1, 28, 28).float() for x in (train_x, test_x))
    mean, std = train_x.mean(), train_x.std()
    return ((train_x - mean) / std, train_y[8:].long()), ((test_x - mean) / std, test_y[8:].long())


def _read(folder, name):
    path = next((p for p in (folder / f"{name}.gz", folder / name) if p.is_file()), None)
    if path is None:
        raise SystemExit(f"{folder} has neither {name}.gz nor {name}.")
    data = _verified(path.read_bytes(), name, path, compressed=path.suffix == ".gz")
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _verified(data, name, source, compressed=True):
    try:
        data = gzip.decompress(data) if compressed else data
    except (OSError, EOFError) as error:
        raise SystemExit(f"{source} is truncated or damaged ({error}).") from None
    if hashlib.sha256(data).hexdigest() != SHA256[name]:
        raise SystemExit(f"{source} has the wrong checksum: it is not Fashion-MNIST's {name}.")
    return data


def _download(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for name in SHA256:
        path, url = folder / f"{name}.gz", f"{URL}{name}.gz"
        if path.exists():
            continue
        print(f"Downloading {url}")
        try:
            with urllib.request.urlopen(url, timeout=60) as response:
                data = response.read()
        except OSError as error:
            raise SystemExit(f"Could not download {url} ({error}). Pass --data-dir.") from None
        _verified(data, name, url)
        path.with_suffix(".part").write_bytes(data)
        path.with_suffix(".part").replace(path)
    return folder
