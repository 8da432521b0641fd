"""Chooses a row's crop among the candidates, by what each does to the model's own answer (after CVPD).

The model first answers on the whole image: that is its "reading". A crop passes if, shown in the image's
place, it moves the distribution of that answer and makes its first word more certain. `Crop.score` adds those
two effects, and subtracts how far erasing the region moves the answer. So the best crop tells the model much
that it missed in the whole image.

A view is the text and images that the model is shown, and `row.problem` is a row's question.
"""

import gc
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import NamedTuple

import torch
from PIL import Image, ImageStat
from torch import Tensor

from megatron_opdv.config.settings import Settings
from megatron_opdv.data.image_edits import pad_to_usable_size
from megatron_opdv.data.prompts import PromptBuilder
from megatron_opdv.data.types import IMAGE_MARK, Box, Row, View
from megatron_opdv.data.views import Sample, original_view, positive_view
from megatron_opdv.errors import RowError, RunError, UserError, as_row_error
from megatron_opdv.gpu import has_gpu, prefers_bf16
from megatron_opdv.models.families.registry import family_of
from megatron_opdv.models.hub import HfModel
from megatron_opdv.rollout.hf_decoding import Prefill, load_model
from megatron_opdv.run.found_crops import Crop
from megatron_opdv.training.search import candidates
from megatron_opdv.training.search.candidates import Candidate

MIN_DIVERGENCE = 0.05  # in nats: how far a crop must move the answer's distribution
ANSWER_TOKENS = 32  # of the response, on which views are compared
_GROUNDING_TOKENS = 64
_FINALISTS = 3  # the best crops that pass, each of which costs one more pass with it erased


class Reading(NamedTuple):
    """What the model makes of the student's own view, which each crop is compared with.

    Attributes:
        token_ids: The start of its greedy response.
        logprobs: The distribution before each of those tokens, [tokens, vocabulary].
        first: The index of the first token that has a letter or a digit, or 0 if none has.
    """

    token_ids: Sequence[int]
    logprobs: Tensor
    first: int


class CropFinder:
    """Searches rows with transformers' own model, one view at a time, so that no layout changes the result.

    Args:
        model: That model, loaded.
        source: Its folder.
        prompts: The student's prompt builder.
        crop_prompts: Builds the prompts of crops.
        max_prompt_length: A crop with a longer prompt is not tried.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        source: HfModel,
        prompts: PromptBuilder,
        crop_prompts: PromptBuilder,
        max_prompt_length: int,
    ) -> None:
        self._model: torch.nn.Module | None = model
        self._source = source
        self._prompts = prompts
        self._crop_prompts = crop_prompts
        self._max_prompt_length = max_prompt_length
        self._grounding_units = family_of(source.config).grounding_units

    def find(self, row: Row) -> Crop | None:
        """Return the best crop of the row's first image, or None if no candidate passes or it has no image.

        The row's own boxes and answer are not read.

        Only the _FINALISTS best crops that pass are tried with their region erased. Raises RunError if the
        model's output is NaN.

        Raises:
            RowError: If the row's images cannot be decoded, or the processor refuses it.
        """
        if not row.images:
            return None
        sample = Sample(row)
        with as_row_error(row.where):
            view = original_view(sample)
            reading = self._read(view)
        if reading.logprobs.isnan().any():
            raise RunError("the model's output is not finite, so no crop can be searched. Check --hf-model.")

        passing = []
        for candidate in self._candidates(sample, view, reading):
            crop = self._measure(sample, candidate, reading)
            if crop and crop.divergence >= MIN_DIVERGENCE and crop.entropy_drop > 0:
                passing.append(crop)
        passing.sort(key=lambda crop: -crop.score)
        finalists = [self._with_erasure(sample, crop, reading) for crop in passing[:_FINALISTS]]
        return max(finalists, key=lambda crop: crop.score, default=None)

    def close(self) -> None:
        """Let go of the model."""
        self._model = None

    def _read(self, view: View) -> Reading:
        """Answer `view` greedily, and return that answer's start with the distribution before each token."""
        prefill = Prefill(self._model, self._prompts.build(view))
        token_ids = prefill.answer(self._source, ANSWER_TOKENS).token_ids
        logprobs = prefill.distributions(token_ids)
        for index, token_id in enumerate(token_ids):
            piece = self._prompts.tokenizer.decode([token_id], skip_special_tokens=True)
            if any(character.isalnum() for character in piece):
                return Reading(token_ids, logprobs, index)
        return Reading(token_ids, logprobs, 0)

    def _candidates(self, sample: Sample, view: View, reading: Reading) -> list[Candidate]:
        """Return the crops to try on the row's first image.

        They are crops around matching lines of a PDF's text, or else bands of lines found in the pixels; the
        box that the model itself points at, if its family can do that; and the cells of grids.
        """
        row = sample.row
        image = sample.images[0]
        question = row.problem.replace(IMAGE_MARK, "").strip()
        response = self._prompts.decode(reading.token_ids)
        found = candidates.text_layer_crops(row.text_lines, question, response)
        if not found:
            found = candidates.line_bands(image)
        if self._grounding_units:
            request = View(f"{IMAGE_MARK}\n{candidates.GROUNDING_PROMPT.format(question)}", view.images[:1])
            prefill = Prefill(self._model, self._prompts.build(request))
            located = self._prompts.decode(prefill.answer(self._source, _GROUNDING_TOKENS).token_ids)
            found += candidates.grounded_crops(located, image.size, self._grounding_units)
        return candidates.usable(found + candidates.grid_cells(image.size), image.size)

    def _measure(self, sample: Sample, candidate: Candidate, reading: Reading) -> Crop | None:
        """Return how far showing only this crop moves the model's answer, and how much surer it makes it.

        The crop is shown as the teacher would see it. The result is None if its prompt would be too long.
        """
        view = positive_view("search", sample.with_row(sample.row.with_found_crop(candidate.box)))
        if self._crop_prompts.length(view) > self._max_prompt_length:
            return None
        logprobs = Prefill(self._model, self._crop_prompts.build(view)).distributions(reading.token_ids)
        entropy_drop = _entropy(reading.logprobs[reading.first]) - _entropy(logprobs[reading.first])
        return Crop(candidate.box, candidate.origin, divergence(reading.logprobs, logprobs), entropy_drop)

    def _with_erasure(self, sample: Sample, crop: Crop, reading: Reading) -> Crop:
        """Return the crop with how far the student's reading moves when that region is erased."""
        view = original_view(sample)
        erased = pad_to_usable_size(_erased(sample.images[0], crop.box))
        view = replace(view, images=(erased, *view.images[1:]))
        logprobs = Prefill(self._model, self._prompts.build(view)).distributions(reading.token_ids)
        return crop._replace(erased_divergence=divergence(reading.logprobs, logprobs))


@contextmanager
def open_finder(
    source: HfModel,
    prompts: PromptBuilder,
    crop_prompts: PromptBuilder,
    max_prompt_length: int,
    device: torch.device,
    dtype: torch.dtype,
) -> Iterator[CropFinder]:
    """Load the whole model on `device` for as long as the block lasts, and give a `CropFinder` with it.

    Raises:
        UserError: If the model does not fit that device.
    """
    finder = None
    try:
        # Loading may draw random numbers. A resume that skips the search must have the same generator state.
        with torch.random.fork_rng(devices=[]):
            model = load_model(source.folder, str(device), dtype)
        finder = CropFinder(model, source, prompts, crop_prompts, max_prompt_length)
        del model
        yield finder
    except torch.OutOfMemoryError:
        raise UserError(
            "--positive-view search needs the whole model on one GPU, and it does not fit. "
            "Pass --bf16 if the run is in float32, or else --positive-view sharp."
        ) from None
    finally:
        if finder:
            finder.close()
        gc.collect()
        if device.type == "cuda":
            torch.cuda.empty_cache()


def search_rows(
    source: HfModel,
    prompts: PromptBuilder,
    rows: Iterable[Row],
    *,
    crop_prompts: PromptBuilder | None = None,
    max_prompt_length: int = Settings.max_prompt_length,
) -> dict[int, Crop | None]:
    """Search a sample of rows in this process, as training would, and store nothing.

    To see a row as the teacher would, pass `row.with_found_crop(crop.box)` to the positive view `search`.

    Args:
        source: The model that searches. It runs on the GPU if there is one.
        prompts: The student's prompt builder.
        rows: The rows to search.
        crop_prompts: The teacher's prompt builder, if that has limits of its own.
        max_prompt_length: A crop with a longer prompt is not tried.

    Returns:
        Each row's crop by its index; None where no candidate passes. A bad row has no entry.
    """
    device = torch.device("cuda" if has_gpu() else "cpu")
    dtype = torch.bfloat16 if prefers_bf16() else torch.float32
    with open_finder(source, prompts, crop_prompts or prompts, max_prompt_length, device, dtype) as finder:
        crops = {}
        for row in rows:
            with suppress(RowError):
                crops[row.index] = finder.find(row)
        return crops


def divergence(first: Tensor, second: Tensor) -> float:
    """Return the mean Jensen-Shannon divergence, in nats, of two log-probabilities [tokens, vocabulary]."""
    mixture = torch.logaddexp(first, second) - math.log(2)
    first_kl = (first.exp() * (first - mixture)).sum(-1)
    second_kl = (second.exp() * (second - mixture)).sum(-1)
    return ((first_kl + second_kl) / 2).mean().item()


def _entropy(logprobs: Tensor) -> float:
    return -(logprobs.exp() * logprobs).sum().item()


def _erased(image: Image.Image, box: Box) -> Image.Image:
    """Return a copy of the image with the box filled with its own mean colour."""
    left, top, right, bottom = map(round, box)
    region = (left, top, right, bottom)
    colour = tuple(map(round, ImageStat.Stat(image.crop(region)).mean))
    erased = image.copy()
    erased.paste(colour, region)
    return erased
