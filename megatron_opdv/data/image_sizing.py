"""How a model's image processor resizes images, and how --max-pixels and its kin change that.

"Limits" are those flags' values, and a single "limit" is a value of --max-pixels. `kwargs` are the
processor's arguments that apply them. A "sharp" view shows a teacher the student's images at a higher
resolution. "Scaling" lowers the limit for one prompt until that fits a target length in tokens. A "round"
limit is one of `limits_to_suggest`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, ClassVar

from megatron_opdv.config.topics import ImageLimits
from megatron_opdv.data.boxes import Size
from megatron_opdv.errors import UserError

type ProcessorKwargs = dict[str, Any]  # keyword arguments that override a processor's own settings

# Each pixel limit that scaling tries is this share of the last. With steps this coarse, questions of
# ordinary lengths all get the same limit, and so one limit in the export reproduces their images.
_SCALING_STEP = 15 / 16
_SUGGESTED_TOKENS = (6144, 4096, 3072, 2048, 1024, 512, 256)  # for one image


class ImageSizing(ABC):
    """One kind of image processor, under a run's limits. Each model family names its subclass.

    The methods that are not abstract suit a processor that gives every image the same size.

    Attributes:
        processor: Transformers' processor of the model.
        limits: The run's overrides of that processor's settings.
        kwargs: Those overrides, as the processor takes them.

    Raises:
        UserError: If the limits are out of range, or mean nothing to this kind of processor.
    """

    pixel_names: ClassVar[tuple[str, ...]] = ("pixel_values",)  # the processor's outputs that a prompt keeps
    keeps_aspect_ratio: ClassVar[bool] = False  # else it stretches an image, or its tiles, to squares

    def __init__(self, processor: Any, limits: ImageLimits) -> None:
        self.processor = processor
        self.image_processor = processor.image_processor
        self.limits = limits
        self.kwargs = self.kwargs_for(limits)

    @abstractmethod
    def kwargs_for(self, limits: ImageLimits) -> ProcessorKwargs:
        """Return the arguments that make the processor keep to `limits`, or raise a UserError."""

    @property
    @abstractmethod
    def max_pixels(self) -> int:
        """The most pixels that an image keeps under the run's limits."""

    @abstractmethod
    def image_tokens(self, size: Size, kwargs: ProcessorKwargs) -> int:
        """Return how many prompt tokens an image of this width and height takes.

        Raises:
            ValueError: If the processor refuses such an image.
        """

    @abstractmethod
    def kept_share(self, size: Size, kwargs: ProcessorKwargs) -> float:
        """Return about what share of each side of an image is left after resizing; at most 1."""

    def kwargs_with(self, max_pixels: int | None) -> ProcessorKwargs:
        """Return the processor's arguments under the run's limits, with `max_pixels` in place of its own."""
        if not max_pixels:
            return self.kwargs
        return self.kwargs_for(replace(self.limits, max_pixels=max_pixels))

    @property
    def seen_pixels(self) -> int:
        """The most pixels of an image that reach the model. That is `max_pixels`, for most processors."""
        return self.max_pixels

    def sharp_limits(self, max_pixels: int) -> ImageLimits:
        """Return the limits for a teacher's higher-resolution (sharp) view of up to `max_pixels`.

        A processor that refuses such a limit keeps the run's own.
        """
        limits = replace(self.limits, max_pixels=max_pixels)
        with suppress(UserError):  # a processor of one size takes no limit
            self.kwargs_for(limits)
            return limits
        return self.limits

    def lowest_limit_that_holds(self, sizes: Sequence[Size], lowest_allowed: int) -> int | None:
        """Return the lowest round --max-pixels, from `lowest_allowed` up, that shrinks none of these images.

        It stops a processor from enlarging small files. None means to keep the run's own limit.
        """
        for limit in reversed(self.limits_to_suggest()):
            kwargs = self.kwargs_with(limit)
            if limit >= lowest_allowed and all(self.kept_share(size, kwargs) == 1 for size in sizes):
                return limit
        return None

    def limits_to_try(self, target_length: int) -> list[int]:
        """Return pixel limits below `max_pixels`, descending, to fit prompts into `target_length` tokens."""
        return []

    def limits_to_suggest(self) -> list[int]:
        """Return round values of --max-pixels below `max_pixels`, descending."""
        return []

    def lowest_limit_that_keeps(self, size: Size) -> int | None:
        """Return the lowest --max-pixels that resizes an image as the run does; None if no lower one does."""
        return None

    def processor_changes(self) -> dict[str, Any]:
        """Return the settings of the processor itself, not of its image processor, that the limits change."""
        return {}

    def first_resize_options(self, size: Size, kwargs: ProcessorKwargs) -> dict[str, Any] | None:
        """Return the arguments of the image processor's first `resize` of an image of this size.

        They let a client shrink an image before it sends it to a server. None means to send it as it is.
        """
        return None

    def check_for_vllm(self) -> None:
        """Raise a UserError if a vLLM server could not resize images as the run's limits ask."""
        return None

    def _size_setting(self, kwargs: ProcessorKwargs) -> Any:
        """Return the image processor's `size` setting, or its override in `kwargs`."""
        return kwargs.get("size", self.image_processor.size)

    def _count_patches(self, size: Size, kwargs: ProcessorKwargs) -> Any:
        """Return the image processor's own count of the patches or tiles of an image."""
        width, height = size
        settings = {"size": dict(self.image_processor.size), **kwargs}
        return self.image_processor.get_number_of_image_patches(height, width, settings)

    def _resize_options(self, kwargs: ProcessorKwargs) -> dict[str, Any]:
        """Return the arguments that every image processor's `resize` takes."""
        from transformers.image_utils import SizeDict

        size = SizeDict(**dict(self._size_setting(kwargs)))
        return {"size": size, "resample": self.image_processor.resample}


class AreaSizing(ImageSizing):
    """Qwen's processor, which keeps an image's shape and bounds its area.

    Its `size` setting calls the fewest pixels "shortest_edge", and the most "longest_edge".
    """

    pixel_names = ("pixel_values", "image_grid_thw")
    keeps_aspect_ratio = True

    def kwargs_for(self, limits: ImageLimits) -> ProcessorKwargs:
        """Return the processor's `size` argument for `limits`, or nothing if they set no bound."""
        if not limits.splitting:
            raise UserError("--no-image-splitting has no effect on this model. Use --max-pixels instead.")
        if limits.max_pixels is None and limits.min_pixels is None:
            return {}
        default_size = self.image_processor.size
        max_pixels = limits.max_pixels
        if max_pixels is None:
            max_pixels = default_size["longest_edge"]
        min_pixels = limits.min_pixels
        if min_pixels is None:
            min_pixels = min(max_pixels, default_size["shortest_edge"])
        if max_pixels < self._pixels_per_token or not 0 < min_pixels <= max_pixels:
            raise UserError(
                f"--max-pixels must be at least {self._pixels_per_token}, "
                f"and --min-pixels between 1 and {max_pixels}."
            )
        return {"size": {"shortest_edge": min_pixels, "longest_edge": max_pixels}}

    @property
    def max_pixels(self) -> int:
        """The largest area, in pixels, that an image keeps under the run's limits."""
        return self._size_setting(self.kwargs)["longest_edge"]

    def image_tokens(self, size: Size, kwargs: ProcessorKwargs) -> int:
        """Return the visual tokens of an image of this width and height, once it is resized."""
        return self._count_patches(size, kwargs) // self.image_processor.merge_size**2

    def kept_share(self, size: Size, kwargs: ProcessorKwargs) -> float:
        """Return the share of each side that is left once an image is shrunk to the largest area."""
        max_pixels = self._size_setting(kwargs)["longest_edge"]
        return min(1.0, math.sqrt(max_pixels / math.prod(size)))

    def sharp_limits(self, max_pixels: int) -> ImageLimits:
        """Return the limits for a teacher's higher-resolution view of up to `max_pixels`.

        The run's fewest pixels stay, so that a small image is enlarged no further than for the student.
        """
        min_pixels = min(max_pixels, self._size_setting(self.kwargs)["shortest_edge"])
        return replace(self.limits, max_pixels=max_pixels, min_pixels=min_pixels)

    def lowest_limit_that_holds(self, sizes: Sequence[Size], lowest_allowed: int) -> int | None:
        """Return None: this processor does not enlarge an image up to its limit, so none lower is needed."""
        return None

    def limits_to_try(self, target_length: int) -> list[int]:
        """Return pixel limits that shrink in steps, from just under `target_length` tokens an image."""
        min_pixels = self._size_setting(self.kwargs)["shortest_edge"]
        lowest = max(min_pixels, self._pixels_per_token)
        limits = []
        tokens = int(target_length * _SCALING_STEP)
        while tokens * self._pixels_per_token > lowest:
            limits.append(tokens * self._pixels_per_token)
            tokens = int(tokens * _SCALING_STEP)
        limits.append(lowest)
        return [limit for limit in limits if limit < self.max_pixels]

    def limits_to_suggest(self) -> list[int]:
        """Return the pixel limits, below the run's own, that give an image a round number of tokens."""
        lowest = max(self.limits.min_pixels or 0, self._pixels_per_token)
        limits = [tokens * self._pixels_per_token for tokens in _SUGGESTED_TOKENS]
        return [limit for limit in limits if lowest <= limit < self.max_pixels]

    def lowest_limit_that_keeps(self, size: Size) -> int | None:
        """Return an image's area after resizing, or None if the run's own limit already shrinks it."""
        if math.prod(size) > self.max_pixels:
            return None
        return self.image_tokens(size, self.kwargs) * self._pixels_per_token

    def first_resize_options(self, size: Size, kwargs: ProcessorKwargs) -> dict[str, Any] | None:
        """Return the arguments of `resize` for an image above the largest area, and else None."""
        max_pixels = self._size_setting(kwargs)["longest_edge"]
        if not self.image_processor.do_resize or math.prod(size) <= max_pixels:
            return None
        return self._resize_options(kwargs) | {"factor": self._token_side}

    @property
    def _token_side(self) -> int:
        """The side, in pixels, of the square that becomes one visual token."""
        return self.image_processor.patch_size * self.image_processor.merge_size

    @property
    def _pixels_per_token(self) -> int:
        return self._token_side**2


class TileSizing(ImageSizing):
    """SmolVLM's processor, which scales an image to a longest side and cuts it into square tiles.

    Its `size` setting has that side, and its `max_image_size` the side of a tile.
    """

    def __init__(self, processor: Any, limits: ImageLimits) -> None:
        """Note the sides of a tile and of a visual token, before `limits` are applied to the processor."""
        self._tile_side = processor.image_processor.max_image_size["longest_edge"]
        # The side, in pixels, of the square that becomes one visual token.
        # It is read now, as a limit below one tile changes image_seq_len.
        self._token_side = self._tile_side // math.isqrt(processor.image_seq_len)
        super().__init__(processor, limits)

    def kwargs_for(self, limits: ImageLimits) -> ProcessorKwargs:
        """Return the processor's arguments. A limit below one tile also sets its `image_seq_len`."""
        if limits.min_pixels is not None:
            raise UserError("--min-pixels has no effect on SmolVLM, which enlarges every image. Remove it.")
        kwargs: ProcessorKwargs = {}
        if not limits.splitting:
            kwargs["do_image_splitting"] = False
        if limits.max_pixels is None:
            return kwargs
        if limits.max_pixels < self._token_side**2:
            raise UserError(f"--max-pixels must be at least {self._token_side**2} for this model.")

        longest_side = min(math.isqrt(limits.max_pixels), self.image_processor.size["longest_edge"])
        tile_side = self._tile_side
        if longest_side < tile_side:
            tokens_per_side = longest_side // self._token_side
            tile_side = tokens_per_side * self._token_side
            kwargs["max_image_size"] = {"longest_edge": tile_side}
            self.processor.image_seq_len = tokens_per_side**2
        kwargs["size"] = {"longest_edge": longest_side // tile_side * tile_side}  # down to whole tiles
        return kwargs

    @property
    def max_pixels(self) -> int:
        """The area of a square with the longest side that the run's limits allow."""
        return self._size_setting(self.kwargs)["longest_edge"] ** 2

    def image_tokens(self, size: Size, kwargs: ProcessorKwargs) -> int:
        """Return the tokens of an image of this width and height: its tiles' and their separators'."""
        _tiles, rows, columns = self._count_patches(size, kwargs)
        text = self.processor.replace_image_token({"rows": [[rows]], "cols": [[columns]]}, 0)  # for image 0
        return len(self.processor.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def kept_share(self, size: Size, kwargs: ProcessorKwargs) -> float:
        """Return the share of each side that is left after resizing. An unsplit image shrinks to a tile."""
        return min(1.0, self._seen_side(kwargs) / max(size))

    @property
    def seen_pixels(self) -> int:
        """The area of a square with the longest side that reaches the model."""
        return self._seen_side(self.kwargs) ** 2

    def sharp_limits(self, max_pixels: int) -> ImageLimits:
        """Return the limits for a teacher's higher-resolution view of up to `max_pixels`.

        They allow tiles even under --no-image-splitting, as an image with more pixels needs several.
        """
        return replace(self.limits, max_pixels=max_pixels, splitting=True)

    def limits_to_try(self, target_length: int) -> list[int]:
        """Return every limit of whole tiles below the run's own, whatever the target length."""
        return self.limits_to_suggest()

    def limits_to_suggest(self) -> list[int]:
        """Return limits of whole tiles, descending, since vLLM cannot shrink a tile."""
        most_tiles = self.image_processor.size["longest_edge"] // self._tile_side
        limits = [(tiles * self._tile_side) ** 2 for tiles in range(most_tiles, 0, -1)]
        return [limit for limit in limits if limit < self.max_pixels]

    def processor_changes(self) -> dict[str, Any]:
        """Return the new number of tokens in a tile if the run's limit shrinks tiles, and else nothing."""
        if not self._shrinks_tiles:
            return {}
        return {"image_seq_len": self.processor.image_seq_len}

    def first_resize_options(self, size: Size, kwargs: ProcessorKwargs) -> dict[str, Any] | None:
        """Return the arguments of `resize` for an image that exceeds the longest side, and else None."""
        longest_side = self._size_setting(kwargs)["longest_edge"]
        if not self.image_processor.do_resize or max(size) <= longest_side:
            return None
        return self._resize_options(kwargs)

    def check_for_vllm(self) -> None:
        """Raise a UserError if the run's limit is below one tile."""
        if self._shrinks_tiles:
            raise UserError(
                f"vLLM cannot shrink this model's tiles: --max-pixels must be {self._tile_side**2} or more"
            )

    def _seen_side(self, kwargs: ProcessorKwargs) -> int:
        """Return the longest side of an image that reaches the model. Without splitting, that is a tile's."""
        longest_side = self._size_setting(kwargs)["longest_edge"]
        if kwargs.get("do_image_splitting", self.image_processor.do_image_splitting):
            return longest_side
        tile = kwargs.get("max_image_size", self.image_processor.max_image_size)
        return min(longest_side, tile["longest_edge"])

    @property
    def _shrinks_tiles(self) -> bool:
        """Whether the run's limit is below one tile."""
        return "max_image_size" in self.kwargs
