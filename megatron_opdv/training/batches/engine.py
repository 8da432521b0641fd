"""The rollout protocol, as the training loop uses it."""

from typing import Protocol

from megatron_opdv.rollout.protocol import Engine
from megatron_opdv.training.student import Student


class TrainingEngine(Engine, Protocol):
    """An engine that draws from the student while it trains.

    Every rank makes every call. A rank passes its replica's requests, and gets its replica's responses.
    The defaults suit an engine that shares the student's own tensors.
    """

    def sync_weights(self, student: Student) -> None:
        """Draw with the student's present weights from now on."""
        return None

    def release_memory(self) -> None:
        """Free the GPU memory that the trainer is about to need."""
        return None
