"""Seeding and restoring random generators, so training draws the same with or without us."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def keeping_random_state(device: torch.device) -> Iterator[None]:
    """Restore Python's, NumPy's and torch's generators afterwards, including `device`'s."""
    states = random.getstate(), np.random.get_state()
    devices = [] if device.type == "cpu" else [device]
    try:
        with torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def seed_host(seed: int) -> None:
    """Seed the generators on the CPU. `torch.manual_seed` would also seed every GPU."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def seed_accelerator(device: torch.device, seed: int) -> None:
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)
