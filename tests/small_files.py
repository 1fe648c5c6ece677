"""Random images in the files of MNIST and CIFAR-10."""

import gzip
import pickle
import struct
from pathlib import Path

import numpy as np


def write_mnist(folder, count=30, name=lambda name: name + ".gz"):
    random = np.random.RandomState(0)
    images, labels = random.randint(256, size=(count, 28, 28), dtype=np.uint8), np.arange(count, dtype=np.uint8) % 10
    for prefix in ("train", "t10k"):
        for kind, values in (("images-idx3", images), ("labels-idx1", labels)):
            content = struct.pack(f">{1 + values.ndim}I", 0x800 + values.ndim, *values.shape) + values.tobytes()
            path = Path(folder, name(f"{prefix}-{kind}-ubyte"))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return images, labels


def write_cifar10(folder, protocol=2, labels=list):
    """Each of the six batches holds the same eight images."""
    images = np.random.RandomState(0).randint(256, size=(8, 3072), dtype=np.uint8)
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name in (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"):
        Path(folder, name).write_bytes(pickle.dumps({"data": images, "labels": labels(range(8))}, protocol))
    return images.reshape(8, 3, 32, 32)
