"""Derives random seeds from a position in the run, so that no random state has to be saved."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive_seed(*position: int | str) -> int:
    """Hashes a position, such as (seed, "model"), to 32 bits: all that torch's and NumPy's generators use."""
    return int.from_bytes(hashlib.blake2b(repr(position).encode(), digest_size=4).digest(), "little")


def reseed(*position: int | str, device: torch.device | None = None) -> None:
    """Seeds the global generators of Python, NumPy, torch and, if given, the device."""
    seed = derive_seed(*position)
    # All three are Mersenne Twisters: given the same seed, they would draw related numbers.
    random.seed(seed ^ 1)
    np.random.seed(seed ^ 2)
    # torch.manual_seed visits every backend, and takes a hundred times as long.
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


@contextmanager
def preserve_random_state() -> Iterator[None]:
    """Restores the global CPU generators of Python, NumPy and torch after the block."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
