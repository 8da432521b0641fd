"""How the Gemmas' image processors resize images. Both enlarge a small image, as they shrink a large one.

"Limits" are --max-pixels and the like, and `kwargs` are the processor's arguments that apply them. A "budget"
is the most visual tokens that Gemma 4 gives one image.
"""

import math
from typing import Any

from megatron_opdv.config.topics import ImageLimits
from megatron_opdv.data.boxes import Size
from megatron_opdv.data.image_sizing import ImageSizing, ProcessorKwargs
from megatron_opdv.errors import UserError

TOKEN_BUDGETS = (70, 140, 280, 560, 1120)  # the visual tokens that Gemma 4 can give an image


class SquareSizing(ImageSizing):
    """Gemma 3's processor, which stretches every image to one square."""

    def kwargs_for(self, limits: ImageLimits) -> ProcessorKwargs:
        """Return no arguments, and refuse every limit."""
        if limits != ImageLimits():
            raise UserError(
                "Gemma 3 gives every image one size, so limits on pixels and --no-image-splitting have no "
                "effect. Remove them."
            )
        if self.image_processor.do_pan_and_scan:
            raise UserError(
                "--hf-model: its processor cuts images into crops, which is not supported. "
                "Set do_pan_and_scan to false in its config."
            )
        return {}

    @property
    def max_pixels(self) -> int:
        """The pixels of the square."""
        return self.image_processor.size["height"] * self.image_processor.size["width"]

    def image_tokens(self, size: Size, kwargs: ProcessorKwargs) -> int:
        """Return an image's tokens, with the line breaks that the processor puts around it.

        If those merge with line breaks of the text, the real prompt is a little shorter.
        """
        text = self.processor.full_image_sequence
        return len(self.processor.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def kept_share(self, size: Size, kwargs: ProcessorKwargs) -> float:
        """Return the share of a side that is left, as if the image kept its shape."""
        return min(1.0, math.sqrt(self.max_pixels / math.prod(size)))


class BudgetSizing(ImageSizing):
    """Gemma 4's processor, which keeps an image's shape and scales it to fill one of TOKEN_BUDGETS.

    A limit on pixels chooses the largest budget within it, which may be above the processor's own.
    """

    pixel_names = ("pixel_values", "image_position_ids")
    keeps_aspect_ratio = True

    def kwargs_for(self, limits: ImageLimits) -> ProcessorKwargs:
        """Return the processor's argument for the most visual tokens that `limits` allow, if they set any."""
        if not limits.splitting:
            raise UserError("--no-image-splitting has no effect on this model. Use --max-pixels instead.")
        if limits.min_pixels is not None:
            raise UserError("--min-pixels has no effect on Gemma 4, which enlarges every image. Remove it.")
        if limits.max_pixels is None:
            return {}
        most_tokens = limits.max_pixels // self._pixels_per_token
        if most_tokens < TOKEN_BUDGETS[0]:
            lowest = TOKEN_BUDGETS[0] * self._pixels_per_token
            raise UserError(f"--max-pixels must be at least {lowest} for this model.")
        return {"max_soft_tokens": max(budget for budget in TOKEN_BUDGETS if budget <= most_tokens)}

    @property
    def max_pixels(self) -> int:
        """The pixels that fill the run's budget."""
        return self._budget(self.kwargs) * self._pixels_per_token

    def image_tokens(self, size: Size, kwargs: ProcessorKwargs) -> int:
        """Return the visual tokens of an image of this size, with the two marks around them."""
        from transformers.models.gemma4.image_processing_gemma4 import get_aspect_ratio_preserving_size

        width, height = size
        pooling = self.image_processor.pooling_kernel_size
        resized = get_aspect_ratio_preserving_size(
            height=height,
            width=width,
            patch_size=self.image_processor.patch_size,
            max_patches=self._budget(kwargs) * pooling**2,
            pooling_kernel_size=pooling,
        )
        marks = 2  # the tokens before and after an image
        return math.prod(resized) // self._pixels_per_token + marks

    def kept_share(self, size: Size, kwargs: ProcessorKwargs) -> float:
        """Return the share of each side that is left within the budget."""
        max_pixels = self._budget(kwargs) * self._pixels_per_token
        return min(1.0, math.sqrt(max_pixels / math.prod(size)))

    def limits_to_try(self, target_length: int) -> list[int]:
        """Return the limits of all smaller budgets, descending."""
        return self.limits_to_suggest()

    def limits_to_suggest(self) -> list[int]:
        """Return the limits of all smaller budgets, descending."""
        limits = [budget * self._pixels_per_token for budget in reversed(TOKEN_BUDGETS)]
        return [limit for limit in limits if limit < self.max_pixels]

    def processor_changes(self) -> dict[str, Any]:
        """Return the processor's own count of an image's tokens, if the limits change it."""
        if not self.kwargs:
            return {}
        return {"image_seq_length": self._budget(self.kwargs)}

    def _budget(self, kwargs: ProcessorKwargs) -> int:
        """Return the most visual tokens that an image gets under these arguments of the processor."""
        return kwargs.get("max_soft_tokens", self.image_processor.max_soft_tokens)

    @property
    def _pixels_per_token(self) -> int:
        """The pixels that become one visual token: a square of patches that are pooled into one."""
        return (self.image_processor.patch_size * self.image_processor.pooling_kernel_size) ** 2
