"""Turns a view into token ids and pixels with the model's own chat template and processor."""

import hashlib
import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import TemplateError

from megatron_opdv.config.settings import ChatOptions, ImageLimits
from megatron_opdv.data.boxes import Size
from megatron_opdv.data.types import IMAGE_MARK, Prompt, Turn, View
from megatron_opdv.errors import UserError

# Each pixel limit that scaling tries is this share of the last. With steps this coarse, questions of
# ordinary lengths all get the same limit, and so one limit in the export reproduces their images.
_SCALING_STEP = 15 / 16


class PromptShape(NamedTuple):
    """All that decides a prompt's length."""

    text_tokens: int  # without the images' marks
    image_sizes: tuple[Size, ...]


def _message(turn: Turn) -> dict[str, Any]:
    """With an image item where the text has a mark."""
    content: list[dict[str, str]] = []
    for index, piece in enumerate(turn.text.split(IMAGE_MARK)):
        if index:
            content.append({"type": "image"})
        if piece:
            content.append({"type": "text", "text": piece})
    # Some templates read the first item, so a turn that was only an image must keep one without it.
    return {"role": turn.role, "content": content or [{"type": "text", "text": ""}]}


class PromptBuilder:
    """Builds one model's prompts. After `scale_to`, it scales down the images of too long a prompt."""

    def __init__(
        self, folder: Path, limits: ImageLimits | None = None, chat: ChatOptions | None = None
    ) -> None:
        from transformers import AutoProcessor

        try:
            self.processor = AutoProcessor.from_pretrained(folder, trust_remote_code=False)
            self.tokenizer = self.processor.tokenizer
        except Exception as error:  # Missing or damaged files raise many types.
            raise UserError(f"--hf-model: cannot load the processor in {folder}: {error}") from None
        if not self.processor.chat_template:
            raise UserError(f"--hf-model: {folder} has no chat template. Use an instruction-tuned model.")
        self._tiled = hasattr(self.processor.image_processor, "max_image_size")
        if self._tiled:  # read now, as a limit below one tile changes image_seq_len
            tile = self.processor.image_processor.max_image_size["longest_edge"]
            self._tile_token_side = tile // math.isqrt(self.processor.image_seq_len)
        self._limits = limits or ImageLimits()
        self.processor_kwargs = self._kwargs_with(None)
        self.target_length: int | None = None  # of a prompt; None if images are never scaled to fit
        self._pixel_limits: list[int] = []  # those that scaling tries, descending
        self._chat, switches = chat or ChatOptions(), "enable_thinking" in str(self.processor.chat_template)
        if self._chat.enable_thinking and not switches:
            raise UserError("--enable-thinking has no effect: this model's chat template has no such switch.")
        if any(mark in self._chat.system_prompt for mark in (IMAGE_MARK, *self._placeholders)):
            raise UserError("--system-prompt cannot hold an image's mark. Put that in the rows' questions.")
        self.template_kwargs = {"enable_thinking": self._chat.enable_thinking} if switches else {}
        self._image_lengths: dict[tuple[Size, int | None], int] = {}

    def scale_to(self, target_length: int | None) -> None:
        """From now on, scale down the images of each prompt with more than `target_length` tokens.

        All images of such a prompt get one pixel limit, the largest at which it fits. Other prompts stay
        as they are. None turns scaling off.
        """
        self.target_length = target_length
        self._pixel_limits = self._limits_to_try(target_length) if target_length else []

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the chat template and of how the tokenizer encodes a sample question."""
        question = _message(Turn("user", f"{IMAGE_MARK}\nIs this 12.50 €, or 七?"))
        plain = dict.fromkeys(self.template_kwargs, False)  # the chat's flags are compared by name
        probe = self.encode(self._template([question], add_generation_prompt=True, **plain))
        return hashlib.sha256(repr((self.processor.chat_template, probe)).encode()).hexdigest()

    def messages(self, view: View) -> list[dict[str, Any]]:
        """A row's own system turn wins over --system-prompt."""
        turns = view.turns
        if self._chat.system_prompt and turns[0].role != "system":
            turns = Turn("system", self._chat.system_prompt), *turns
        return [_message(turn) for turn in turns]

    def build(self, view: View) -> Prompt:
        images = [list(view.images)] if view.images else None
        try:
            inputs = self.processor(
                text=[self._render(view)],
                images=images,
                return_tensors="pt",
                add_special_tokens=False,
                **(self.processor_kwargs_for(view) if images else {}),
            )
        except ValueError as error:
            raise UserError(f"the model's processor refuses it: {error}") from None
        pixels = {name: inputs[name] for name in ("pixel_values", "image_grid_thw") if name in inputs}
        return Prompt(view, inputs["input_ids"][0], pixels)

    def length(self, view: View) -> int:
        return self.count_tokens(view, [image.size for image in view.images])

    def count_tokens(self, view: View, sizes: Sequence[Size]) -> int:
        """The prompt's length from its text, and its images' widths and heights."""
        return self.scaled_length(self.shape(view, sizes))

    def shape(self, view: View, sizes: Sequence[Size] | None = None) -> PromptShape:
        """The view's shape. `sizes` stands for its images where they are not decoded."""
        if sizes is None:
            sizes = [image.size for image in view.images]
        return PromptShape(len(self.encode(self._render(view))) - len(sizes), tuple(sizes))

    def scaled_length(self, shape: PromptShape) -> int:
        """The tokens of such a prompt as `build` makes it."""
        return self.length_with(shape, self.pixel_limit(shape))

    def length_with(self, shape: PromptShape, max_pixels: int | None) -> int:
        """The tokens of such a prompt under `max_pixels`; with None, under this builder's own limits."""
        return shape.text_tokens + sum(self._image_length(size, max_pixels) for size in shape.image_sizes)

    def pixel_limit(self, shape: PromptShape) -> int | None:
        """The limit to which this prompt's images are scaled down, or None if they are not.

        If it fits at no limit, that is the lowest one, and the caller finds the prompt too long.
        """
        target = self.target_length
        if target is None or not self._pixel_limits or not shape.image_sizes:
            return None
        unscaled = self.length_with(shape, None)
        if unscaled <= target:
            return None
        first = bisect_left(
            self._pixel_limits, True, key=lambda limit: self.length_with(shape, limit) <= target
        )
        limit = self._pixel_limits[min(first, len(self._pixel_limits) - 1)]
        return limit if self.length_with(shape, limit) < unscaled else None

    def limit_for_export(self, shapes: Iterable[PromptShape]) -> int | None:
        """The lowest --max-pixels that leaves every image of these prompts as large as `build` makes it.

        None if no image is scaled down, or if some keep the processor's own limit.
        """
        own_limit = self._own_max_pixels
        largest = 0
        scaled = False
        for shape in shapes:
            if limit := self.pixel_limit(shape):
                scaled = True
                largest = max(largest, limit)
                continue
            for size in shape.image_sizes:
                if self._tiled or math.prod(size) > own_limit:
                    return None
                largest = max(largest, self._image_length(size, None) * self._pixels_per_token)
        return largest if scaled and largest < own_limit else None

    def processor_kwargs_for(self, view: View) -> dict[str, Any]:
        """The processor's settings for this view's images."""
        limit = self.pixel_limit(self.shape(view)) if self._pixel_limits else None
        return self._kwargs_with(limit) if limit else self.processor_kwargs

    def kept_share(self, size: Size, view: View | None = None) -> float:
        """About how much of each side of an image is left once the processor has resized it, in `view`."""
        images = self.processor.image_processor
        settings = self.processor_kwargs_for(view) if view else self.processor_kwargs
        most = settings.get("size", images.size)["longest_edge"]
        if not self._tiled:
            return min(1.0, math.sqrt(most / math.prod(size)))
        if not settings.get("do_image_splitting", images.do_image_splitting):
            most = min(most, settings.get("max_image_size", images.max_image_size)["longest_edge"])
        return min(1.0, most / max(size))

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def answer_ids(self, view: View, answer: str, end_ids: Sequence[int]) -> list[int]:
        """The answer as the chat template writes the assistant's turn, up to its end token."""
        self.check_answer(answer)
        turn = {"role": "assistant", "content": [{"type": "text", "text": answer}]}
        whole, prompt = self._template([*self.messages(view), turn]), self._render(view)
        ids = self.encode(whole[len(prompt) :] if whole.startswith(prompt) else answer)
        return [*takewhile(lambda token: token not in end_ids, ids), end_ids[0]]

    def check_answer(self, answer: str) -> None:
        """Refuse an answer that spells out a special token: an end token would cut the answer short."""
        special = (token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special)
        if found := next((token for token in special if token in answer), None):
            raise UserError(f"its answer holds the model's special token {found}. Remove or reword it.")

    def decode(self, ids: Sequence[int]) -> str:
        """A response's text."""
        return self._opening + self.tokenizer.decode(list(ids), skip_special_tokens=True)

    @cached_property
    def _opening(self) -> str:
        """Where the prompt opens the thinking, a response cut short in it must not pass for an answer."""
        return "<think>" * self._render(View("?")).rstrip().endswith("<think>")

    @cached_property
    def _placeholders(self) -> list[str]:
        tokens = (getattr(self.processor, name, IMAGE_MARK) for name in ("image_token", "video_token"))
        return [token for token in tokens if token != IMAGE_MARK]

    def _template(self, messages: list[dict[str, Any]], **options: Any) -> str:
        try:
            return self.processor.apply_chat_template(
                messages, tokenize=False, **self.template_kwargs | options
            )
        except TemplateError as error:
            raise UserError(f"the model's chat template refuses these turns: {error}") from None

    def _render(self, view: View) -> str:
        for token in self._placeholders:
            if any(token in turn.text for turn in view.turns):
                raise UserError(
                    f"its text holds the model's placeholder {token}. Write {IMAGE_MARK} instead."
                )
        return self._template(self.messages(view), add_generation_prompt=True)

    def _image_length(self, size: Size, max_pixels: int | None) -> int:
        if (size, max_pixels) not in self._image_lengths:
            images = self.processor.image_processor
            settings = {"size": dict(images.size), **self._kwargs_with(max_pixels)}
            try:
                patches = images.get_number_of_image_patches(size[1], size[0], settings)
            except ValueError as error:
                raise UserError(f"the model's processor refuses it: {error}") from None
            if self._tiled:
                grid = {"rows": [[patches[1]]], "cols": [[patches[2]]]}
                length = len(self.encode(self.processor.replace_image_token(grid, 0)))
            else:
                length = patches // images.merge_size**2
            self._image_lengths[size, max_pixels] = length
        return self._image_lengths[size, max_pixels]

    @property
    def _pixels_per_token(self) -> int:
        """For a processor that does not cut images into tiles."""
        images = self.processor.image_processor
        return (images.patch_size * images.merge_size) ** 2

    @property
    def _own_max_pixels(self) -> int:
        edge = self.processor_kwargs.get("size", self.processor.image_processor.size)["longest_edge"]
        return edge**2 if self._tiled else edge

    def _limits_to_try(self, target_length: int) -> list[int]:
        """Descending pixel limits below this builder's own."""
        images = self.processor.image_processor
        if self._tiled:  # in whole tiles, since vLLM cannot shrink one
            tile = images.max_image_size["longest_edge"]
            limits = [(tiles * tile) ** 2 for tiles in range(images.size["longest_edge"] // tile, 0, -1)]
        else:
            min_pixels = self.processor_kwargs.get("size", images.size)["shortest_edge"]
            lowest = max(min_pixels, self._pixels_per_token)
            limits = []
            tokens = int(target_length * _SCALING_STEP)
            while tokens * self._pixels_per_token > lowest:
                limits.append(tokens * self._pixels_per_token)
                tokens = int(tokens * _SCALING_STEP)
            limits.append(lowest)
        return [limit for limit in limits if limit < self._own_max_pixels]

    def limits_to_suggest(self) -> list[int]:
        """Round values of --max-pixels below this builder's own limit, descending."""
        if self._tiled:
            return self._limits_to_try(1)
        lowest = max(self._limits.min_pixels or 0, self._pixels_per_token)
        limits = [tokens * self._pixels_per_token for tokens in (6144, 4096, 3072, 2048, 1024, 512, 256)]
        return [limit for limit in limits if lowest <= limit < self._own_max_pixels]

    def _kwargs_with(self, max_pixels: int | None) -> dict[str, Any]:
        limits = replace(self._limits, max_pixels=max_pixels) if max_pixels else self._limits
        return self._tile_limits(limits) if self._tiled else self._area_limits(limits)

    def _area_limits(self, limits: ImageLimits) -> dict[str, Any]:
        if not limits.splitting:
            raise UserError("--no-image-splitting has no effect on this model. Use --max-pixels instead.")
        if limits.max_pixels is None and limits.min_pixels is None:
            return {}
        images = self.processor.image_processor
        token = self._pixels_per_token
        most = images.size["longest_edge"] if limits.max_pixels is None else limits.max_pixels
        fewest = min(most, images.size["shortest_edge"]) if limits.min_pixels is None else limits.min_pixels
        if most < token or not 0 < fewest <= most:
            raise UserError(f"--max-pixels must be at least {token}, and --min-pixels between 1 and {most}.")
        return {"size": {"shortest_edge": fewest, "longest_edge": most}}

    def _tile_limits(self, limits: ImageLimits) -> dict[str, Any]:
        if limits.min_pixels is not None:
            raise UserError("--min-pixels has no effect on SmolVLM, which enlarges every image. Remove it.")
        settings: dict[str, Any] = {} if limits.splitting else {"do_image_splitting": False}
        if limits.max_pixels is None:
            return settings
        images = self.processor.image_processor
        tile = images.max_image_size["longest_edge"]
        token = self._tile_token_side
        if limits.max_pixels < token**2:
            raise UserError(f"--max-pixels must be at least {token**2} for this model.")
        side = min(math.isqrt(limits.max_pixels), images.size["longest_edge"])
        if side < tile:
            tile = side // token * token
            settings["max_image_size"] = {"longest_edge": tile}
            self.processor.image_seq_len = (tile // token) ** 2
        return settings | {"size": {"longest_edge": side // tile * tile}}
