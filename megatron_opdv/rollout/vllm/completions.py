"""One chat completion: the request that we send to vLLM, and what we accept as its reply."""

from __future__ import annotations

import base64
import io
import math
from typing import TYPE_CHECKING, Any

from megatron_opdv.data.prompts import PromptBuilder
from megatron_opdv.errors import RunError
from megatron_opdv.rollout.protocol import Request, Response, Sampling
from megatron_opdv.rollout.vllm.servers import PassingError

if TYPE_CHECKING:
    from PIL.Image import Image

    from megatron_opdv.models.hub import HfModel


def request_body(
    request: Request, sampling: Sampling, model: HfModel, prompts: PromptBuilder
) -> dict[str, Any]:
    """Every sampling setting is given, as vLLM fills those left out from generation_config.json."""
    view = request.prompt.view
    messages = prompts.messages(view)
    processor_kwargs = prompts.processor_kwargs_for(view)
    slots = [item for message in messages for item in message["content"] if item["type"] == "image"]
    for item, image in zip(slots, view.images, strict=True):
        item.update(type="image_url", image_url={"url": _png_url(shrink(image, prompts, processor_kwargs))})
    body = {
        "messages": messages,
        "chat_template_kwargs": prompts.template_kwargs,
        "add_special_tokens": False,
        "n": sampling.n if sampling.temperature else 1,  # vLLM refuses several greedy responses
        "seed": request.seed % (2**63 - sampling.n),  # it adds each response's index
        "max_completion_tokens": sampling.max_tokens,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": 0,
        "min_p": 0.0,
        "repetition_penalty": 1.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "logit_bias": {str(token): -100.0 for token in model.banned_ids},  # the lowest that it takes
        "stop_token_ids": list(model.end_ids),
        "ignore_eos": True,  # so that no token but those ends a response
        "logprobs": True,
        "top_logprobs": 0,
        "return_token_ids": True,
    }
    if view.images and processor_kwargs:
        body["mm_processor_kwargs"] = processor_kwargs
    return body


def shrink(image: Image, prompts: PromptBuilder, processor_kwargs: dict[str, Any]) -> Image:
    """Do the processor's first resize here, if that makes the image smaller and changes no pixel value."""
    from torchvision.transforms.v2.functional import pil_to_tensor, to_pil_image
    from transformers.image_utils import SizeDict

    processor = prompts.processor.image_processor
    size = SizeDict(**processor_kwargs.get("size", dict(processor.size)))
    tiled = hasattr(processor, "max_image_size")
    if not processor.do_resize or (max(image.size) if tiled else math.prod(image.size)) <= size.longest_edge:
        return image
    settings = {"size": size, "resample": processor.resample}
    if not tiled:
        settings["factor"] = processor.patch_size * processor.merge_size
    small = processor.resize(pil_to_tensor(image)[None], **settings)
    try:
        settled = processor.resize(small, **settings).shape == small.shape
    except ValueError:  # rounding has made a thin image too thin for the processor
        settled = False
    return to_pil_image(small[0]) if settled else image


def _png_url(image: Image) -> str:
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
    wanted = sampling.n if sampling.temperature else 1
    try:
        their_prompt = [int(token) for token in reply["prompt_token_ids"]]
        choices = sorted(reply["choices"], key=lambda choice: choice["index"])
        drawn = [
            (
                tuple(int(token) for token in choice["token_ids"]),
                tuple(float(entry["logprob"]) for entry in choice["logprobs"]["content"]),
                choice["finish_reason"],
            )
            for choice in choices
        ]
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise PassingError(f"{url} sent a reply without token ids or log-probabilities ({error!r})") from None
    if (our_prompt := request.prompt.token_ids.tolist()) != their_prompt:
        cause = _mismatch(our_prompt, their_prompt, model, prompts)
        raise RunError(f"{url} builds another prompt than we do for row {request.row}: {cause}")
    if len(drawn) != wanted:
        raise PassingError(f"{url} sent {len(drawn)} responses instead of {wanted}")

    responses = []
    for ids, logprobs, reason in drawn:
        if not 0 < len(ids) == len(logprobs) <= sampling.max_tokens or reason not in ("stop", "length"):
            raise PassingError(
                f"{url} sent {len(ids)} tokens, {len(logprobs)} log-probabilities and the end {reason!r}"
            )
        if not all(0 <= token < model.vocab_size for token in ids) or not all(map(math.isfinite, logprobs)):
            raise PassingError(
                f"{url} sent a token outside the vocabulary, or a log-probability that is not finite"
            )
        truncated = ids[-1] not in model.end_ids
        if truncated and len(ids) < sampling.max_tokens:
            raise PassingError(
                f"{url} cut a response at {len(ids)} of {sampling.max_tokens} tokens. Start it with "
                f"--generation-config vllm and --max-model-len {len(our_prompt) + sampling.max_tokens}"
            )
        responses.append(Response(ids, logprobs, truncated))
    return responses * (sampling.n // wanted)


def _mismatch(ours: list[int], theirs: list[int], model: HfModel, prompts: PromptBuilder) -> str:
    counts = [ids.count(model.config.image_token_id) for ids in (ours, theirs)]
    if counts[0] != counts[1]:
        return (
            f"it makes {counts[1]} image tokens and we make {counts[0]}, so it resizes images differently. "
            "Start it without --mm-processor-kwargs, from the same model files; we send our limits."
        )
    pairs = enumerate(zip(ours, theirs, strict=False))
    place = next((index for index, (a, b) in pairs if a != b), min(len(ours), len(theirs)))
    texts = [
        "".join(token or "?" for token in prompts.tokenizer.convert_ids_to_tokens(ids[place : place + 16]))
        for ids in (ours, theirs)
    ]
    kind = "thinking template" if "think" in "".join(texts) else "chat template or tokenizer"
    return (
        f"from token {place} it has {texts[1]!r} and we have {texts[0]!r}, so its {kind} differs. "
        "Start it with `opdv serve`, from the same model files and without --chat-template."
    )
