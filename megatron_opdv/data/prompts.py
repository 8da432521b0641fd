"""Turns a view into token ids and pixels with the model's own chat template and processor."""

import hashlib
import math
from collections.abc import Sequence
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from megatron_opdv.config.settings import ChatOptions, ImageLimits
from megatron_opdv.data.types import IMAGE_MARK, Prompt, Turn, View
from megatron_opdv.errors import UserError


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
        limits = limits or ImageLimits()
        self.processor_kwargs = self._tile_limits(limits) if self._tiled else self._area_limits(limits)
        self._chat, switches = chat or ChatOptions(), "enable_thinking" in str(self.processor.chat_template)
        if self._chat.enable_thinking and not switches:
            raise UserError("--enable-thinking has no effect: this model's chat template has no such switch.")
        if any(mark in self._chat.system_prompt for mark in (IMAGE_MARK, *self._placeholders)):
            raise UserError("--system-prompt cannot hold an image's mark. Put that in the rows' questions.")
        self.template_kwargs = {"enable_thinking": self._chat.enable_thinking} if switches else {}
        self._image_lengths: dict[tuple[int, int], int] = {}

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
                **(self.processor_kwargs if images else {}),
            )
        except ValueError as error:
            raise UserError(f"the model's processor refuses it: {error}") from None
        pixels = {name: inputs[name] for name in ("pixel_values", "image_grid_thw") if name in inputs}
        return Prompt(view, inputs["input_ids"][0], pixels)

    def length(self, view: View) -> int:
        return self.count_tokens(view, [image.size for image in view.images])

    def count_tokens(self, view: View, sizes: Sequence[tuple[int, int]]) -> int:
        """The prompt's length from its text, and its images' widths and heights."""
        return len(self.encode(self._render(view))) + sum(self._image_length(size) - 1 for size in sizes)

    def kept_share(self, size: tuple[int, int]) -> float:
        """About how much of each side of an image is left after the processor has resized it."""
        images = self.processor.image_processor
        settings = self.processor_kwargs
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

    def _image_length(self, size: tuple[int, int]) -> int:
        if size not in self._image_lengths:
            images = self.processor.image_processor
            settings = {"size": dict(images.size), **self.processor_kwargs}
            try:
                patches = images.get_number_of_image_patches(size[1], size[0], settings)
            except ValueError as error:
                raise UserError(f"the model's processor refuses it: {error}") from None
            if self._tiled:
                grid = {"rows": [[patches[1]]], "cols": [[patches[2]]]}
                length = len(self.encode(self.processor.replace_image_token(grid, 0)))
            else:
                length = patches // images.merge_size**2
            self._image_lengths[size] = length
        return self._image_lengths[size]

    def _area_limits(self, limits: ImageLimits) -> dict[str, Any]:
        if not limits.splitting:
            raise UserError("--no-image-splitting has no effect on this model. Use --max-pixels instead.")
        if limits.max_pixels is None and limits.min_pixels is None:
            return {}
        images = self.processor.image_processor
        token = (images.patch_size * images.merge_size) ** 2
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
        token = tile // math.isqrt(self.processor.image_seq_len)
        if limits.max_pixels < token**2:
            raise UserError(f"--max-pixels must be at least {token**2} for this model.")
        side = min(math.isqrt(limits.max_pixels), images.size["longest_edge"])
        if side < tile:
            tile = side // token * token
            settings["max_image_size"] = {"longest_edge": tile}
            self.processor.image_seq_len = (tile // token) ** 2
        return settings | {"size": {"longest_edge": side // tile * tile}}
