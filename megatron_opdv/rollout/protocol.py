"""The one interface between the trainer, or an evaluation, and whatever draws responses.

To "push" is to send the student's new weights to vLLM servers. A "ban" keeps a token, such as an image
placeholder, from being drawn.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from megatron_opdv.data.types import Prompt
from megatron_opdv.errors import RunError

if TYPE_CHECKING:
    from torch import Tensor

type Weights = Iterable[tuple[str, Tensor]]  # whole tensors under their Hugging Face checkpoint names
type Rollouts = list[list[Response]]  # for each request, in order, its responses


class StaleWeights(RunError):
    """A server lacks the latest weights, as after a restart. Send them again, then repeat the call."""


@dataclass(frozen=True)
class Sampling:
    """Every sampling setting. There is no top-k or penalty.

    Attributes:
        n: The number of responses to each prompt.
        max_tokens: The most tokens in a response.
        temperature: Divides the logits. 0 is greedy decoding.
        top_p: The probability mass that nucleus sampling keeps.
    """

    n: int
    max_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0


@dataclass(frozen=True)
class Request:
    """One prompt to draw responses for.

    Attributes:
        prompt: Its token ids and pixels.
        seed: Decides the random draws of its responses. It is below 2**63.
        row: The index of the data row that the prompt was made from.
        step: The training step that it belongs to.
        slot: Its index among the prompts of that step.
    """

    prompt: Prompt
    seed: int
    row: int
    step: int = 0
    slot: int = 0


@dataclass(frozen=True)
class Response:
    """One sequence that was drawn after a prompt.

    Attributes:
        token_ids: Never empty. The last is an end token, unless the response is truncated.
        logprobs: Each token's log-probability over the whole vocabulary, before any ban, temperature or
            top-p. None if they are not known.
        truncated: Whether it reached the length limit before an end token.
    """

    token_ids: tuple[int, ...]
    logprobs: tuple[float, ...] | None = None
    truncated: bool = False


class Engine(Protocol):
    """Draws responses to prompts.

    A caller that has other work to do meanwhile calls `submit`, and later `collect`. Any other calls
    `generate`, which is both at once. A subclass must write `generate`. It overrides `submit` if it can work
    in the background.
    """

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> Rollouts:
        """Return `sampling.n` responses for each request, in order."""

    def submit(self, requests: Sequence[Request], sampling: Sampling) -> Future[Rollouts]:
        """Start to draw responses, and return the handle that `collect` takes.

        By default they are drawn before this returns.
        """
        return completed(self.generate(requests, sampling))

    def collect(self, submitted: Future[Rollouts]) -> Rollouts:
        """Wait for the responses that `submit` started, and return them.

        Raises:
            StaleWeights: A server lost the weights that it was pushed.
        """
        return submitted.result()

    def close(self) -> None:
        """Free what the engine holds. It cannot be used afterwards."""
        return None


def completed(rollouts: Rollouts) -> Future[Rollouts]:
    """Return a handle for `Engine.collect` whose responses are already there."""
    future: Future[Rollouts] = Future()
    future.set_result(rollouts)
    return future
