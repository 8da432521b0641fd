"""Decides which prompts decode together, so that their caches stay within a budget. It holds no tensor."""

from collections import Counter, deque
from collections.abc import Iterable, Sequence

from megatron_opdv.rollout.embedded.cache import CacheSize
from megatron_opdv.rollout.protocol import Sampling

FIRST_CAPACITY = 256  # tokens that a response's cache first holds; most need no more


class Scheduler:
    """Forms batches of prompts in order, and preempts the last prompts of a batch that outgrows the budget.

    A prompt is known by its index in `prompt_lengths`. A batch's responses are numbered prompt by prompt,
    `sampling.n` for each, as in `Runner`. A batch always has at least one prompt, whatever the budget.

    Args:
        size: The cache's bytes for a token and for a sequence.
        budget: The bytes that a batch's cache may take.

    Attributes:
        capacity: The tokens that the cache must hold for each response of the present batch.
        preempted: The prompts that were taken out of the present batch. They start again in the next.
    """

    def __init__(
        self, prompt_lengths: Sequence[int], sampling: Sampling, size: CacheSize, budget: float
    ) -> None:
        self._prompt_lengths = prompt_lengths
        self._sampling = sampling
        self._size = size
        self._budget = budget
        self._waiting = deque(range(len(prompt_lengths)))
        self._batch: list[int] = []
        self._starting_capacity = min(FIRST_CAPACITY, sampling.max_tokens)
        self.capacity = self._starting_capacity
        self.preempted: set[int] = set()

    def next_batch(self) -> list[int]:
        """Start a batch with as many waiting prompts as fit, and return them. It is empty when none waits."""
        if not self._waiting:
            return []
        self.capacity = self._starting_capacity
        self.preempted = set()
        count = self._count_that_fits((prompt, self._sampling.n) for prompt in self._waiting)
        self._batch = [self._waiting.popleft() for _ in range(count)]
        return self._batch

    def schedule(self, running: list[int], length: int) -> list[int]:
        """Return which of the batch's `running` responses, of `length` tokens each, go on decoding.

        All do, until they outgrow `capacity`, the cache's tokens for each. That then doubles, and the
        prompts that no longer fit in the memory budget are preempted: they go back to the queue.
        """
        if length <= self.capacity:
            return running
        self.capacity = min(2 * self.capacity, self._sampling.max_tokens)
        running_by_prompt = Counter(self._prompt_of(response) for response in running)
        kept_count = self._count_that_fits(running_by_prompt.items())
        preempted = list(running_by_prompt)[kept_count:]
        if preempted:
            self.preempted.update(preempted)
            self._waiting.extendleft(reversed(preempted))
            self._starting_capacity = self.capacity  # or the next batch would outgrow the budget likewise
        return [response for response in running if self._prompt_of(response) not in self.preempted]

    def _prompt_of(self, response: int) -> int:
        return self._batch[response // self._sampling.n]

    def _count_that_fits(self, prompts_and_responses: Iterable[tuple[int, int]]) -> int:
        """Return how many leading (prompt, number of responses) pairs fit in the cache budget; at least 1."""
        count = 0
        total_bytes = 0.0
        for prompt, responses in prompts_and_responses:
            total_bytes += self._size.group(self._prompt_lengths[prompt], responses, self.capacity)
            if total_bytes > self._budget:
                break
            count += 1
        return max(1, count)
