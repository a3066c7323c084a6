"""The sizes of the engine's steps and cache, from the kind of device and its free memory."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax

from bayes_uq.devices.memory import gigabytes
from bayes_uq.errors import InputError


class Footprint(NamedTuple):
    """A device's bytes for a cached token, and while computing one, for all members."""

    slot: int
    step_token: int
    read_token: int


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """How the engine cuts its work. Each size is a compiled program.

    Attributes:
        accelerated: Whether the device works beside the host, which then plans a step ahead.
        steps: Tokens that pass through the blocks at once.
        reads: Tokens that get logits at once.
        caches: Tokens that a cache may hold at first.
        step_rows, read_rows: The most tokens times members. They bound the scratch memory.
        cache_bytes: The most that a cache takes, unless one request alone needs more.
        grid_bytes: The most that attention gathers at once, on an accelerator.
        blocks: The most layers in one call. More take longer to compile, and fewer to dispatch.
        fixed_cost: Reading the weights takes as long as multiplying them with this many tokens.
        fill: A size that would be less efficient than this gives way to the one below.
        ahead: Finished requests that may wait for an earlier one.
    """

    accelerated: bool
    steps: tuple[int, ...]
    reads: tuple[int, ...]
    caches: tuple[int, ...]
    step_rows: int
    read_rows: int
    cache_bytes: float
    grid_bytes: int
    blocks: int
    fixed_cost: int
    fill: float
    ahead: int

    def fitting(self, count: int, sizes: Sequence[int]) -> int:
        """The smallest size that holds `count`, or the one below if that wastes less on padding."""
        index = min(bisect_left(sizes, count), len(sizes) - 1)
        too_empty = count + self.fixed_cost < self.fill * (sizes[index] + self.fixed_cost)
        return sizes[index - 1] if index and too_empty else sizes[index]

    def scratch(self, footprint: Footprint) -> int:
        """The bytes that the largest step and read take while they run."""
        tokens = self.steps[-1] * footprint.step_token + self.reads[-1] * footprint.read_token
        return tokens + 2 * self.grid_bytes

    def slots(self, footprint: Footprint, free: float) -> int:
        """A new cache's tokens. It leaves half of the spare memory to other engines and models."""
        room = min(self.cache_bytes, (free - self.scratch(footprint)) / 2)
        return _up_to(self.caches, room / footprint.slot)[-1]

    def within(self, footprint: Footprint, members: int, free: float) -> Sizes:
        """The sizes for this many members in `free` bytes. `InputError` if even the least fail."""
        for shrink in (1, 2, 4, 8, 16, 32, 64):
            sizes = replace(
                self,
                steps=_up_to(self.steps, self.step_rows / members / shrink),
                reads=_up_to(self.reads, self.read_rows / members / shrink),
                grid_bytes=self.grid_bytes // shrink,
            )
            if sizes.scratch(footprint) <= free / 3:
                break
        if (least := sizes.scratch(footprint) + self.caches[0] * footprint.slot) > free:
            raise InputError(
                f"Generating with {members} member(s) takes at least {gigabytes(least)} on each "
                f"device beside the weights, and {gigabytes(free)} are free. {REMEDY}"
            )
        return sizes


REMEDY = "Use fewer members, or split the model over more devices with a mesh such as model=4."
CPU = Sizes(
    accelerated=False,
    steps=(4, 16, 32, 64, 256, 512),
    reads=(2, 16, 64),
    caches=(512, 1024, 2048, 4096),  # few, so that centre and members can share programs
    step_rows=2048,
    read_rows=128,
    cache_bytes=320 * 2**20,
    grid_bytes=0,
    blocks=1,
    fixed_cost=40,
    fill=0.6,
    ahead=512,
)
ACCELERATOR = Sizes(
    accelerated=True,
    steps=(16, 64, 128, 256, 512, 1024, 2048, 4096),
    reads=(16, 128, 512, 1024),
    caches=tuple(2**power for power in range(9, 19)),
    step_rows=4096,
    read_rows=1024,
    cache_bytes=math.inf,
    grid_bytes=2**31,
    blocks=8,
    fixed_cost=200,
    fill=0.8,
    ahead=4096,
)


def default_sizes() -> Sizes:
    """Those for JAX's default kind of device."""
    return CPU if jax.default_backend() == "cpu" else ACCELERATOR


def _up_to(sizes: tuple[int, ...], limit: float) -> tuple[int, ...]:
    return tuple(size for size in sizes if size <= limit) or sizes[:1]
