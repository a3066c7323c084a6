"""Who holds which slot of the cache. Prompts that begin alike hold the same slots."""

from collections.abc import Iterable, Sequence

_START = -1


class Slots:
    """Reference-counted slots, with a trie over the prompts that are stored in them."""

    def __init__(self, capacity: int) -> None:
        self.capacity = 0
        self._free: list[int] = []
        self._holders: dict[int, int] = {}
        self._children: dict[tuple[int, int], int] = {}  # (previous slot, token) to slot
        self._edges: dict[int, tuple[int, int]] = {}  # the reverse
        self._remembered: Sequence[int] = ()
        self.grow(capacity)

    @property
    def free(self) -> int:
        """How many slots nobody holds."""
        return len(self._free)

    def grow(self, capacity: int) -> None:
        """Add slots at the end."""
        self._free[:0] = reversed(range(self.capacity, capacity))
        self.capacity = capacity

    def take(self) -> int:
        """A slot for one holder."""
        slot = self._free.pop()
        self._holders[slot] = 1
        return slot

    def cached(self, prompt: Sequence[int]) -> list[int]:
        """The slots of the longest beginning of `prompt` that is stored already."""
        slots, slot = [], _START
        for token in prompt:
            if (slot, token) not in self._children:
                break
            slot = self._children[slot, token]
            slots.append(slot)
        return slots

    def hold_prompt(self, prompt: Sequence[int], cached: Sequence[int]) -> list[int]:
        """A slot for each token: the `cached` ones, then new ones that later prompts can share."""
        slots = list(cached)
        self._hold(slots)
        for token in prompt[len(slots) :]:
            edge, slot = (slots[-1] if slots else _START, token), self.take()
            self._children[edge], self._edges[slot] = slot, edge
            slots.append(slot)
        return slots

    def remember(self, slots: Sequence[int]) -> None:
        """Keep one finished prompt, in place of the last, for the next one to share."""
        self._hold(slots)
        self.release(self._remembered)
        self._remembered = slots

    def release(self, slots: Iterable[int]) -> None:
        """Give up one hold on each slot."""
        for slot in slots:
            self._holders[slot] -= 1
            if not self._holders[slot]:
                self._free.append(slot)
                if slot in self._edges:
                    del self._children[self._edges.pop(slot)]

    def _hold(self, slots: Iterable[int]) -> None:
        for slot in slots:
            self._holders[slot] += 1
