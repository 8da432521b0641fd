"""Lets Megatron reduce gradients during the backward pass, although replicas do not run the same graph.

Megatron starts a bucket's reduction when all its gradients are ready, and expects the same ones at every
step. But a replica's last pack may have no image, or no rows at all. Its buckets would then start late or
never, and pair up with other buckets on the other replicas. So they start here, in one fixed order.
"""

from functools import partial
from typing import Any

from torch import Tensor


class OrderedReduction:
    """Starts the reduction of each of DDP's bucket groups once it and all before it have their gradients.

    Whatever has not started when the backward pass ends, Megatron starts then, in the same order.
    """

    def __init__(self, bucket_groups: list[Any]) -> None:
        self._groups = bucket_groups
        for index, group in enumerate(self._groups):
            # This replaces Megatron's count of ready gradients, so it never expects a fixed set of them.
            group.register_grad_ready = partial(self._ready, index)
        self.reset()

    def reset(self) -> None:
        """Wait for every gradient again. Call it before each step's backward passes."""
        self._waiting = [set(group.params) for group in self._groups]
        self._started = 0  # how many groups, from the first, have started their reduction

    def _ready(self, index: int, parameter: Tensor, _force_all_reduce: bool = False) -> None:
        """Note that `parameter`, of bucket group `index`, has its gradient; start the reductions now due.

        Megatron calls this. A group is due once it and every group before it have all their gradients.
        """
        if not self._groups[index].is_last_microbatch:
            return
        # `remove` raises on a parameter's second gradient, which could come too late to be reduced.
        self._waiting[index].remove(parameter)
        while self._started < len(self._groups) and not self._waiting[self._started]:
            self._groups[self._started].start_grad_sync()
            self._started += 1
