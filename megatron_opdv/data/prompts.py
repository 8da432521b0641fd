"""Turns a view into token ids and pixels with the model's own chat template and processor.

A view is the text and images that a model is shown, with a "mark" (`<image>`) in the text for each image. A
"sharp" view is a teacher's: the same images at a higher resolution than the student's, built by a second
builder with higher limits. A "limit" is the most pixels of one image, and the "sizing" knows how the
processor resizes under it. To "scale to fit" is to lower the limit for one prompt until it has at most
`target_length` tokens. A prompt's "shape" is its text length and image sizes.
"""

from __future__ import annotations

import copy
import hashlib
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import groupby, takewhile
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import TemplateError

from megatron_opdv.config.topics import ChatOptions, ImageLimits
from megatron_opdv.data.boxes import Size
from megatron_opdv.data.image_sizing import ImageSizing, ProcessorKwargs
from megatron_opdv.data.types import IMAGE_MARK, Prompt, Turn, View
from megatron_opdv.errors import UserError

type Message = dict[str, Any]  # one turn, as a chat template takes it

SHARP_SCALE = 2  # by default a sharp view has this many times each side of what the student sees
_THINKING_TOKENS = 4096  # a thinking model's user is warned of a shorter limit on responses
# Gemma 4's special tokens around its thoughts, and the marks by which the scorer knows thoughts.
_THINKING_MARKS = {"<|channel>": "<think>", "<channel|>": "</think>"}


class PromptShape(NamedTuple):
    """All that decides a prompt's length."""

    text_tokens: int  # without the images' marks
    image_sizes: tuple[Size, ...]  # each image's width and height
    sharp: bool = False  # as in the view


class PromptBuilder:
    """Builds one model's prompts. After `scale_to`, it scales down the images of too long a prompt.

    `models.hub.load_prompt_builder` makes one with the image sizing of the model's family.

    Args:
        folder: Holds the model's processor, tokenizer and chat template.
        sizing_class: Knows how that processor resizes images.
        limits: Overrides of the processor's own limits.
        chat: The system prompt, and whether the model thinks.

    Raises:
        UserError: If the folder's files cannot be loaded, or the options do not suit the model.
    """

    def __init__(
        self,
        folder: Path,
        sizing_class: type[ImageSizing],
        limits: ImageLimits | None = None,
        chat: ChatOptions | None = None,
    ) -> None:
        """Load the processor, apply the limits to it, and check the chat options against its template."""
        from transformers import AutoProcessor

        try:
            self.processor = AutoProcessor.from_pretrained(folder, trust_remote_code=False)
            self.tokenizer = self.processor.tokenizer
        except Exception as error:  # Missing or damaged files raise many types.
            raise UserError(f"--hf-model: cannot load the processor in {folder}: {error}") from None
        if not self.processor.chat_template:
            raise UserError(f"--hf-model: {folder} has no chat template. Use an instruction-tuned model.")

        self._unlimited_processor = copy.copy(self.processor)  # a sizing may change its processor's settings
        self._use_sizing(sizing_class(self.processor, limits or ImageLimits()))

        self._chat = chat or ChatOptions()
        self.template_kwargs: dict[str, bool] = {}
        if "enable_thinking" in str(self.processor.chat_template):
            self.template_kwargs["enable_thinking"] = self._chat.enable_thinking
        elif self._chat.enable_thinking:
            raise UserError("--enable-thinking has no effect: this model's chat template has no such switch.")
        if any(mark in self._chat.system_prompt for mark in (IMAGE_MARK, *self._placeholders)):
            raise UserError("--system-prompt cannot hold an image's mark. Put that in the rows' questions.")

    def _use_sizing(self, sizing: ImageSizing) -> None:
        """Resize images as `sizing` does. This resets scaling to fit, the cached lengths and sharp views."""
        self.sizing = sizing
        self.processor = sizing.processor
        self.processor_kwargs = sizing.kwargs  # for images that are not scaled to fit
        self.target_length: int | None = None  # of a prompt; None if images are never scaled to fit
        self._pixel_limits: list[int] = []  # those that scaling tries, descending
        self._image_lengths: dict[tuple[Size, int | None], int] = {}  # by image size and pixel limit
        self._sharp: PromptBuilder | None = None  # builds the sharp views
        self._student_pixels: int | None = None  # set only in that builder, whose limit never goes below it

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the chat template and of how the tokenizer encodes a sample question."""
        question = _message(Turn("user", f"{IMAGE_MARK}\nIs this 12.50 €, or 七?"))
        switches_off = dict.fromkeys(self.template_kwargs, False)  # a resume compares those flags itself
        text = self._apply_template([question], add_generation_prompt=True, **switches_off)
        hashed = (self.processor.chat_template, self.encode(text))
        return hashlib.sha256(repr(hashed).encode()).hexdigest()

    # Prompts.

    def messages(self, view: View) -> list[Message]:
        """Return a view's turns as chat messages. A row's own system turn wins over --system-prompt."""
        turns = list(view.turns)
        if self._chat.system_prompt and turns[0].role != "system":
            turns.insert(0, Turn("system", self._chat.system_prompt))
        return [_message(turn) for turn in turns]

    def build(self, view: View) -> Prompt:
        """Return a view's token ids and pixels, up to where the assistant's answer starts.

        Raises:
            UserError: If the chat template or the processor refuses the view.
        """
        with _reporting_refusals():
            text = self._render(view)
            images = None
            kwargs: ProcessorKwargs = {}
            if view.images:
                images = [list(view.images)]
                kwargs = self.processor_kwargs_for(view)
            inputs = self._builder_for(view.sharp).processor(
                text=[text], images=images, return_tensors="pt", add_special_tokens=False, **kwargs
            )
        pixels = {name: inputs[name] for name in self.sizing.pixel_names if name in inputs}
        return Prompt(view, inputs["input_ids"][0], pixels)

    def processor_kwargs_for(self, view: View) -> ProcessorKwargs:
        """Return the processor's arguments for this view's images, with any scaling to fit."""
        if not self._pixel_limits and not view.sharp:
            return self.processor_kwargs
        return self._kwargs_for_shape(self.shape(view))

    def kept_shares(self, shape: PromptShape) -> list[float]:
        """Return about what share of each side is left after resizing, for each image of such a prompt."""
        kwargs = self._kwargs_for_shape(shape)
        return [self.sizing.kept_share(size, kwargs) for size in shape.image_sizes]

    # Their lengths, counted without processing any image.

    def length(self, view: View) -> int:
        """Return the number of tokens that `build` would make of a view."""
        return self.scaled_length(self.shape(view))

    def count_tokens(self, view: View, sizes: Sequence[Size]) -> int:
        """Return the length of a view whose images are not decoded, given their widths and heights."""
        return self.scaled_length(self.shape(view, sizes))

    def shape(self, view: View, sizes: Sequence[Size] | None = None) -> PromptShape:
        """Return a view's text length and image sizes. `sizes` stands for images that are not decoded."""
        if sizes is None:
            sizes = [image.size for image in view.images]
        tokens_with_marks = len(self.encode(self._render(view)))
        return PromptShape(tokens_with_marks - len(sizes), tuple(sizes), view.sharp)

    def scaled_length(self, shape: PromptShape) -> int:
        """Return the number of tokens of such a prompt as `build` makes it, with any scaling to fit."""
        builder = self._builder_for(shape.sharp)
        return builder.length_with(shape, builder._applied_limit(shape))

    def length_with(self, shape: PromptShape, max_pixels: int | None) -> int:
        """Return the tokens of such a prompt under `max_pixels`; with None, under the builder's limits."""
        image_tokens = sum(self._image_length(size, max_pixels) for size in shape.image_sizes)
        return shape.text_tokens + image_tokens

    # Sharp views.

    def sharpen(
        self, student: PromptBuilder, max_pixels: int | None = None, target_length: int | None = None
    ) -> None:
        """Set the resolution of sharp views, which show the teacher more pixels than the student sees.

        It stores a second builder, with a higher pixel limit, which `_builder_for` hands out for such views.
        A processor may enlarge a small image up to that limit, which would add tokens but no detail. So the
        second builder remembers the student's pixels, and `_applied_limit` lowers the limit for such images.

        Args:
            student: The student's builder, which may be this one.
            max_pixels: The most pixels of an image. By default four times as many as the student sees.
            target_length: Sharp prompts with more tokens are scaled down to fit.
        """
        student_pixels = student.sizing.seen_pixels
        sizing_class = type(self.sizing)
        limits = self.sizing.sharp_limits(max_pixels or SHARP_SCALE**2 * student_pixels)
        sharp = copy.copy(self)
        sharp._use_sizing(sizing_class(copy.copy(self._unlimited_processor), limits))
        sharp._student_pixels = student_pixels
        sharp.scale_to(target_length)
        self._sharp = sharp

    def _builder_for(self, sharp: bool) -> PromptBuilder:
        """Return the builder whose limits apply to a view: this one, unless the view is `sharp`.

        If `sharpen` has not been called, the sharp builder is made now, with this builder as the student.
        """
        if not sharp:
            return self
        if self._sharp is None:
            self.sharpen(self)
        assert self._sharp
        return self._sharp

    def _kwargs_for_shape(self, shape: PromptShape) -> ProcessorKwargs:
        """Return the processor's arguments for the images of such a prompt."""
        builder = self._builder_for(shape.sharp)
        return builder.sizing.kwargs_with(builder._applied_limit(shape))

    def _applied_limit(self, shape: PromptShape) -> int | None:
        """Return the pixel limit for this prompt's images, if it is below the builder's own; else None.

        A prompt gets one if it must be scaled down to fit, or if it is a teacher's sharp (higher-resolution)
        view of small images, which the processor would needlessly enlarge.
        """
        limits = [self.pixel_limit(shape)]
        if self._student_pixels:
            limits.append(self.sizing.lowest_limit_that_holds(shape.image_sizes, self._student_pixels))
        return min(filter(None, limits), default=None)

    # Scaling to fit.

    def scale_to(self, target_length: int | None) -> None:
        """From now on, scale down the images of each prompt with more than `target_length` tokens.

        All images of such a prompt get one pixel limit, the largest at which it fits. Other prompts stay
        as they are. None turns scaling off.
        """
        self.target_length = target_length
        self._pixel_limits = self.sizing.limits_to_try(target_length) if target_length else []
        # Sharp views that are scaled to fit follow the new length.
        if target_length and self._sharp and self._sharp.target_length:
            self._sharp.scale_to(target_length)

    def pixel_limit(self, shape: PromptShape) -> int | None:
        """Return the limit to which this prompt's images are scaled down, or None if they are not.

        If it fits at no limit, that is the lowest one, and the caller finds the prompt too long.
        """
        target_length = self.target_length
        if target_length is None or not self._pixel_limits or not shape.image_sizes:
            return None
        unscaled_length = self.length_with(shape, None)
        if unscaled_length <= target_length:
            return None

        def fits(limit: int) -> bool:
            return self.length_with(shape, limit) <= target_length

        # The limits descend, so `fits` is False and then True: search for the first True.
        first_fit = bisect_left(self._pixel_limits, True, key=fits)
        limit = self._pixel_limits[min(first_fit, len(self._pixel_limits) - 1)]
        # A limit that saves no token is not applied.
        if self.length_with(shape, limit) >= unscaled_length:
            return None
        return limit

    def limit_for_export(self, shapes: Iterable[PromptShape]) -> int | None:
        """Return the lowest --max-pixels that leaves every image of these prompts as large as `build` does.

        The exported model's processor gets this limit, so that it sees images as they were in training.

        It is None if no image is scaled down, or if some keep the processor's own limit.
        """
        needed_limit = 0
        any_scaled = False
        for shape in shapes:
            scaled_limit = self.pixel_limit(shape)
            if scaled_limit:
                any_scaled = True
                needed_limit = max(needed_limit, scaled_limit)
                continue
            for size in shape.image_sizes:
                image_limit = self.sizing.lowest_limit_that_keeps(size)
                if image_limit is None:
                    return None
                needed_limit = max(needed_limit, image_limit)
        if any_scaled and needed_limit < self.sizing.max_pixels:
            return needed_limit
        return None

    def limits_to_suggest(self) -> list[int]:
        """Return round values of --max-pixels below this builder's own limit, descending."""
        return self.sizing.limits_to_suggest()

    # Text.

    def encode(self, text: str) -> list[int]:
        """Return the token ids of `text`, with no special token added."""
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def decode(self, ids: Sequence[int]) -> str:
        """Return a response's text, without special tokens, but with any thoughts marked as such."""
        marks = self._thinking_marks
        text = self._response_opening
        for is_mark, run in groupby(ids, lambda token: token in marks):
            if is_mark:
                text += "".join(marks[token] for token in run)
            else:
                text += self.tokenizer.decode(list(run), skip_special_tokens=True)
        return text

    def answer_ids(self, view: View, answer: str, end_ids: Sequence[int]) -> list[int]:
        """Return the token ids of an answer to `view`, as the chat template writes the assistant's turn.

        `end_ids` are the model's end-of-sequence tokens. The result is cut at the first of them that the
        template writes, and ends with `end_ids[0]`.
        """
        self.check_answer(answer)
        turn = {"role": "assistant", "content": [{"type": "text", "text": answer}]}
        conversation = self._apply_template([*self.messages(view), turn])
        prompt = self._render(view)
        # Some templates write the prompt differently once an answer follows. The bare answer is then used.
        text = conversation.removeprefix(prompt) if conversation.startswith(prompt) else answer
        before_end = takewhile(lambda token: token not in end_ids, self.encode(text))
        return [*before_end, end_ids[0]]

    def check_answer(self, answer: str) -> None:
        """Raise a UserError if an answer spells out a special token: an end token would cut it short."""
        for token in self.tokenizer.added_tokens_decoder.values():
            if token.special and token.content in answer:
                raise UserError(
                    f"its answer holds the model's special token {token.content}. Remove or reword it."
                )

    @property
    def thinks(self) -> bool:
        """Whether the model thinks before it answers, always or by --enable-thinking."""
        return bool(self._response_opening) or self._chat.enable_thinking

    def thinking_notice(self, max_response_length: int) -> str | None:
        """Return advice if the model thinks before it answers, and this limit leaves that little room."""
        if not self.thinks or max_response_length >= _THINKING_TOKENS:
            return None
        other_fix = "remove --enable-thinking" if self._chat.enable_thinking else "use its Instruct model"
        return (
            f"This model thinks before it answers, within the {max_response_length:,} tokens of a response, "
            "and one that is cut off while thinking has no answer. "
            f"Raise --max-response-length to {_THINKING_TOKENS} or more, or {other_fix}."
        )

    @cached_property
    def _thinking_marks(self) -> dict[int, str]:
        """Those of _THINKING_MARKS that the tokenizer has, by token id."""
        added = self.tokenizer.get_added_vocab()
        return {added[token]: mark for token, mark in _THINKING_MARKS.items() if token in added}

    @cached_property
    def _response_opening(self) -> str:
        """The text to put before each decoded response: "<think>" if the prompt ends in it, else nothing.

        Without it, a response that is cut short while thinking would pass for an answer.
        """
        prompt = self._render(View("?"))
        return "<think>" if prompt.rstrip().endswith("<think>") else ""

    @cached_property
    def _placeholders(self) -> list[str]:
        """The processor's own marks for images, videos and sound, where they differ from ours."""
        tokens = [getattr(self.processor, f"{kind}_token", None) for kind in ("image", "video", "audio")]
        tokens.append(getattr(self.tokenizer, "image_token", None))  # Gemma 3's processor names another
        return [token for token in dict.fromkeys(tokens) if token and token != IMAGE_MARK]

    def _apply_template(self, messages: list[Message], **options: Any) -> str:
        """Return the chat template's text for `messages`. `options` win over `template_kwargs`."""
        kwargs = self.template_kwargs | options
        try:
            return self.processor.apply_chat_template(messages, tokenize=False, **kwargs)
        except TemplateError as error:
            raise UserError(f"the model's chat template refuses these turns: {error}") from None

    def _render(self, view: View) -> str:
        """Return a view's text up to where the assistant's answer starts, with one placeholder an image."""
        for token in self._placeholders:
            if any(token in turn.text for turn in view.turns):
                raise UserError(
                    f"its text holds the model's placeholder {token}. Write {IMAGE_MARK} instead."
                )
        return self._apply_template(self.messages(view), add_generation_prompt=True)

    def _image_length(self, size: Size, max_pixels: int | None) -> int:
        """Return the tokens of one image under `max_pixels`. Each size and limit is counted once."""
        key = (size, max_pixels)
        if key not in self._image_lengths:
            kwargs = self.sizing.kwargs_with(max_pixels)
            with _reporting_refusals():
                self._image_lengths[key] = self.sizing.image_tokens(size, kwargs)
        return self._image_lengths[key]


def _message(turn: Turn) -> Message:
    """Return a turn as a chat message, with an image item wherever its text has <image>."""
    content: list[dict[str, str]] = []
    for index, piece in enumerate(turn.text.split(IMAGE_MARK)):
        if index > 0:
            content.append({"type": "image"})
        if piece:
            content.append({"type": "text", "text": piece})
    if not content:
        # Some templates read the first item, so a turn that was only an image must keep one without it.
        content.append({"type": "text", "text": ""})
    return {"role": turn.role, "content": content}


@contextmanager
def _reporting_refusals() -> Iterator[None]:
    """Turn the ValueError with which a processor refuses its input into a UserError."""
    try:
        yield
    except ValueError as error:
        raise UserError(f"the model's processor refuses it: {error}") from None
