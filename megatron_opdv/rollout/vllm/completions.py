"""One chat completion: the request that we send to vLLM, and what we accept as its reply."""

from __future__ import annotations

import base64
import io
import math
from typing import TYPE_CHECKING, Any, NamedTuple

from megatron_opdv.data.prompts import PromptBuilder
from megatron_opdv.errors import RunError
from megatron_opdv.rollout.protocol import Request, Response, Sampling
from megatron_opdv.rollout.vllm.server import TransientError

if TYPE_CHECKING:
    from PIL.Image import Image

    from megatron_opdv.models.hub import HfModel

CHAT_PATH = "/v1/chat/completions"
_LOWEST_LOGIT_BIAS = -100.0  # that vLLM takes
_TOKENS_SHOWN = 16  # of each prompt, where two differ


class _Choice(NamedTuple):
    """One response as the server sent it, before it is checked."""

    token_ids: tuple[int, ...]
    logprobs: tuple[float, ...]
    finish_reason: object


def request_body(
    request: Request, sampling: Sampling, model: HfModel, prompts: PromptBuilder
) -> dict[str, Any]:
    """Return the JSON body that asks for a request's responses, with its images inline.

    Every sampling setting is given, as vLLM fills those left out from generation_config.json.
    """
    view = request.prompt.view
    processor_kwargs = prompts.processor_kwargs_for(view)
    messages = prompts.messages(view)
    for item, image in zip(_image_items(messages), view.images, strict=True):
        small = shrink(image, prompts, processor_kwargs)
        item.update(type="image_url", image_url={"url": _png_url(small)})

    body = {
        "messages": messages,
        "chat_template_kwargs": prompts.template_kwargs,
        "add_special_tokens": False,
        "n": _distinct_responses(sampling),
        "seed": request.seed % (2**63 - sampling.n),  # vLLM adds each response's index to it
        "max_completion_tokens": sampling.max_tokens,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": 0,
        "min_p": 0.0,
        "repetition_penalty": 1.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "logit_bias": {str(token): _LOWEST_LOGIT_BIAS for token in model.banned_ids},
        "stop_token_ids": list(model.end_ids),
        "ignore_eos": True,  # so that no token but those ends a response
        "logprobs": True,
        "top_logprobs": 0,
        "return_token_ids": True,
    }
    if view.images and processor_kwargs:
        body["mm_processor_kwargs"] = processor_kwargs
    return body


def _distinct_responses(sampling: Sampling) -> int:
    """Return how many responses to ask for. vLLM refuses several greedy ones, which would be equal."""
    return sampling.n if sampling.temperature else 1


def _image_items(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the items of chat messages that stand for images, in order."""
    items = []
    for message in messages:
        items += [item for item in message["content"] if item["type"] == "image"]
    return items


def shrink(image: Image, prompts: PromptBuilder, processor_kwargs: dict[str, Any]) -> Image:
    """Do the image processor's first resize here, so that less is sent.

    The image is returned as it is unless that makes it smaller, and the server's own resize would then leave
    it unchanged. So the model sees the same pixels either way.
    """
    from torchvision.transforms.v2.functional import pil_to_tensor, to_pil_image

    resize_kwargs = prompts.sizing.first_resize_options(image.size, processor_kwargs)
    if resize_kwargs is None:
        return image

    processor = prompts.processor.image_processor
    small = processor.resize(pil_to_tensor(image)[None], **resize_kwargs)
    try:
        resized_again = processor.resize(small, **resize_kwargs)
    except ValueError:  # rounding has made a thin image too thin for the processor
        return image
    return to_pil_image(small[0]) if resized_again.shape == small.shape else image


def _png_url(image: Image) -> str:
    """Return a data URL with the image's pixels alone."""
    bare = image.copy()
    bare.info = {}  # a transparent colour or an orientation would make the server change pixels
    buffer = io.BytesIO()
    bare.save(buffer, "PNG", compress_level=1)
    return "data:image/png;base64," + base64.b64encode(buffer.getbuffer()).decode()


def read_reply(
    reply: dict[str, Any],
    url: str,
    request: Request,
    sampling: Sampling,
    model: HfModel,
    prompts: PromptBuilder,
) -> list[Response]:
    """Check the reply of the server at `url` to `request_body`, and return its `sampling.n` responses.

    Raises:
        TransientError: The reply is malformed or incomplete.
        RunError: The server made other token ids of the prompt than we did.
    """
    try:
        their_prompt = [int(token) for token in reply["prompt_token_ids"]]
        in_order = sorted(reply["choices"], key=lambda choice: choice["index"])
        choices = [_parse_choice(choice) for choice in in_order]
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        message = f"{url} sent a reply without token ids or log-probabilities ({error!r})"
        raise TransientError(message) from None

    our_prompt = request.prompt.token_ids.tolist()
    if our_prompt != their_prompt:
        cause = _explain_mismatch(our_prompt, their_prompt, model, prompts)
        raise RunError(f"{url} builds another prompt than we do for row {request.row}: {cause}")
    expected_count = _distinct_responses(sampling)
    if len(choices) != expected_count:
        raise TransientError(f"{url} sent {len(choices)} responses instead of {expected_count}")

    responses = [_to_response(choice, url, model, len(our_prompt), sampling.max_tokens) for choice in choices]
    copies = sampling.n // expected_count  # more than one only for a greedy response
    return responses * copies


def _parse_choice(choice: dict[str, Any]) -> _Choice:
    """Read the token ids, log-probabilities and finish reason from one of the `choices` of a reply."""
    token_ids = tuple(int(token) for token in choice["token_ids"])
    logprobs = tuple(float(entry["logprob"]) for entry in choice["logprobs"]["content"])
    return _Choice(token_ids, logprobs, choice["finish_reason"])


def _to_response(choice: _Choice, url: str, model: HfModel, prompt_length: int, max_tokens: int) -> Response:
    """Return a choice as a response. Raise TransientError unless it is valid and ended as it should."""
    token_ids, logprobs, finish_reason = choice
    length = len(token_ids)
    has_valid_length = 0 < length <= max_tokens and length == len(logprobs)
    if not has_valid_length or finish_reason not in ("stop", "length"):
        raise TransientError(
            f"{url} sent {length} tokens, {len(logprobs)} log-probabilities and the end {finish_reason!r}"
        )
    is_in_vocabulary = all(0 <= token < model.vocab_size for token in token_ids)
    if not is_in_vocabulary or not all(map(math.isfinite, logprobs)):
        raise TransientError(
            f"{url} sent a token outside the vocabulary, or a log-probability that is not finite"
        )
    truncated = token_ids[-1] not in model.end_ids
    if truncated and length < max_tokens:
        raise TransientError(
            f"{url} cut a response at {length} of {max_tokens} tokens. Start it with "
            f"--generation-config vllm and --max-model-len {prompt_length + max_tokens}"
        )
    return Response(token_ids, logprobs, truncated)


def _explain_mismatch(ours: list[int], theirs: list[int], model: HfModel, prompts: PromptBuilder) -> str:
    """Return the likely cause, and the fix, of a server's token ids for a prompt that differ from ours.

    If the numbers of image tokens differ, the server resizes images differently. Otherwise the message
    shows both prompts from the first token that differs, and blames the chat template or the tokenizer.
    """
    our_image_tokens = ours.count(model.config.image_token_id)
    their_image_tokens = theirs.count(model.config.image_token_id)
    if our_image_tokens != their_image_tokens:
        return (
            f"it makes {their_image_tokens} image tokens and we make {our_image_tokens}, so it resizes "
            "images differently. Start it without --mm-processor-kwargs, from the same model files; we send "
            "our limits."
        )

    start = _common_prefix_length(ours, theirs)

    def excerpt(token_ids: list[int]) -> str:
        tokens = prompts.tokenizer.convert_ids_to_tokens(token_ids[start : start + _TOKENS_SHOWN])
        return "".join(token or "?" for token in tokens)

    our_text = excerpt(ours)
    their_text = excerpt(theirs)
    culprit = "thinking template" if "think" in our_text + their_text else "chat template or tokenizer"
    return (
        f"from token {start} it has {their_text!r} and we have {our_text!r}, so its {culprit} differs. "
        "Start it with `opdv serve`, from the same model files and without --chat-template."
    )


def _common_prefix_length(first: list[int], second: list[int]) -> int:
    """Return how many leading items the two lists have in common."""
    shorter = min(len(first), len(second))
    for index in range(shorter):
        if first[index] != second[index]:
            return index
    return shorter
