"""The one interface between the trainer, or an evaluation, and whatever draws responses."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from megatron_opdv.data.types import Prompt
from megatron_opdv.errors import RunError

if TYPE_CHECKING:
    from torch import Tensor

type Weights = Iterable[tuple[str, Tensor]]  # whole tensors under their Hugging Face checkpoint names


class StaleWeights(RunError):
    """A server lacks the latest push, as after a restart. Push again, then repeat the call."""


@dataclass(frozen=True)
class Sampling:
    """Every sampling setting. There is no top-k or penalty."""

    n: int
    max_tokens: int
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0


@dataclass(frozen=True)
class Request:
    prompt: Prompt
    seed: int  # below 2**63
    row: int
    step: int = 0
    slot: int = 0  # its place among the prompts of its step


@dataclass(frozen=True)
class Response:
    token_ids: tuple[int, ...]  # never empty; ends with the end token unless truncated
    logprobs: tuple[float, ...] | None = (
        None  # over the whole vocabulary, before any ban, temperature or top-p
    )
    truncated: bool = False


class Engine(Protocol):
    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Response]]:
        """Return `sampling.n` responses for each request, in order."""

    def close(self) -> None: ...
