"""Derives random seeds from a position in the run, so that no random state has to be saved."""

import hashlib
import random
from collections.abc import Callable, Iterator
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


def save_random_state(device: torch.device | None = None) -> Callable[[], None]:
    """Returns a function that puts the generators that `reseed` sets back to where they are now."""
    python_state, numpy_state, torch_state = random.getstate(), np.random.get_state(), torch.get_rng_state()
    backend = torch.get_device_module(device) if device is not None and device.type != "cpu" else None
    device_state = backend and backend.get_rng_state(device)

    def restore() -> None:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)
        if backend:
            backend.set_rng_state(device_state, device)

    return restore


def peek_random_numbers() -> tuple[float, ...]:
    """Returns the next number of each global CPU generator, and leaves the generators as they are."""
    with preserve_random_state():
        return random.random(), np.random.rand(), torch.rand(1).item()


@contextmanager
def preserve_random_state() -> Iterator[None]:
    """Restores the global CPU generators of Python, NumPy and torch after the block."""
    restore = save_random_state()
    try:
        yield
    finally:
        restore()
