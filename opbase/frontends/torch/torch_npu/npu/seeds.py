"""The device's generator of random numbers, which gives each random kernel its seed."""

from collections.abc import Sequence

import torch

from opbase.frontends.torch.context import context_of, has_npu, next_device_seed, npu
from opbase.frontends.torch.torch_npu.npu.devices import DeviceLike, simulated


def manual_seed(seed: int) -> None:
    next_device_seed[0] = int(seed)
    if has_npu():
        context_of(npu()).generator.manual_seed(int(seed))


def seed() -> None:
    manual_seed(torch.Generator().seed())


manual_seed_all, seed_all = manual_seed, seed


def initial_seed() -> int:
    return int(context_of(npu()).generator.initial_seed())


def get_rng_state(device: DeviceLike = None) -> torch.Tensor:
    return context_of(simulated(device)).generator.get_state()


def set_rng_state(new_state: torch.Tensor, device: DeviceLike = None) -> None:
    context_of(simulated(device)).generator.set_state(new_state)


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state()]


def set_rng_state_all(new_states: Sequence[torch.Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)
