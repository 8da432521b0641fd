"""Decides which prompts decode together, so that their caches stay within a budget."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate

from megatron_opdv.rollout.embedded.cache import CacheSize
from megatron_opdv.rollout.protocol import Sampling

FIRST_CAPACITY = 256  # tokens that a response is first given room for; most need no more


class Scheduler:
    """Prompts are known by their index in `prompt_lengths`. A batch gets at least one."""

    def __init__(
        self, prompt_lengths: Sequence[int], sampling: Sampling, size: CacheSize, budget: float
    ) -> None:
        self._prompt_lengths = prompt_lengths
        self._sampling = sampling
        self._size = size
        self._budget = budget
        self._waiting = deque(range(len(prompt_lengths)))
        self._starting_capacity = min(FIRST_CAPACITY, sampling.max_tokens)
        self.capacity = self._starting_capacity  # tokens that each response of the batch has room for

    def next_batch(self) -> list[int]:
        """As many waiting prompts as fit, in order. It is empty when none is waiting."""
        if not self._waiting:
            return []
        self.capacity = self._starting_capacity
        count = self._count_that_fits((prompt, self._sampling.n) for prompt in self._waiting)
        return [self._waiting.popleft() for _ in range(count)]

    def grow(self, running: Mapping[int, int]) -> list[int]:
        """Double the capacity, given how many responses of each prompt are still running.

        Returns:
            The prompts that no longer fit. They start again in the next batch.
        """
        self.capacity = min(2 * self.capacity, self._sampling.max_tokens)
        postponed = list(running)[self._count_that_fits(running.items()) :]
        if postponed:
            self._waiting.extendleft(reversed(postponed))
            self._starting_capacity = self.capacity  # or the next batch would outgrow the budget likewise
        return postponed

    def _count_that_fits(self, prompts_and_responses: Iterable[tuple[int, int]]) -> int:
        sizes = (
            self._size.group(self._prompt_lengths[prompt], responses, self.capacity)
            for prompt, responses in prompts_and_responses
        )
        return max(1, sum(total <= self._budget for total in accumulate(sizes)))
