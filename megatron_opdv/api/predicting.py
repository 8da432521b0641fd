"""`megatron_opdv.predict`, which `opdv predict` also runs.

A model's "usage" is how it was asked in training: the question, the system prompt, the response length, and
whether its images had a red box drawn on them. A "problem" is a question with its `<image>` placeholder. The
"embedded" engine generates in this process.
"""

from __future__ import annotations

import logging
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron_opdv.config.flags import build_options, flag
from megatron_opdv.config.topics import ChatOptions, ImageLimits
from megatron_opdv.data.image_edits import pad_to_usable_size
from megatron_opdv.data.types import IMAGE_MARK, Box, View
from megatron_opdv.errors import UserError
from megatron_opdv.inference.pictures import ImagePath, Picture, find_pictures, parse_box, with_red_box
from megatron_opdv.labelling.marks import drawn_boxes
from megatron_opdv.quiet import quiet_megatron
from megatron_opdv.storage import Record

if TYPE_CHECKING:
    from megatron_opdv.inference.usage import Usage

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PredictOptions:
    """The flags of `opdv predict`. Those that are left out are as the model was trained."""

    hf_model: str = flag(help="an export, a run or one of its checkpoints, or any model", metavar="MODEL")
    prompt: str | None = flag(None, "the question (default: that of training)", metavar="TEXT")
    box: str | None = flag(None, "draw a red box here on each image, in pixels", metavar="X1,Y1,X2,Y2")
    system_prompt: str | None = flag(None, "default: that of training", metavar="TEXT")
    enable_thinking: bool = flag(False, "let the model think before it answers")
    max_pixels: int | None = flag(None, "most pixels of an image (default: as in training)")
    min_pixels: int | None = flag(None, "fewest pixels of an image (Qwen models)")
    no_image_splitting: bool = flag(False, "one tile an image (SmolVLM)")
    max_response_length: int | None = flag(
        None, "most tokens in a response (default: training's with its prompt, and else 1024)"
    )


def predict(hf_model: ImagePath, images: ImagePath | Iterable[ImagePath], **flags: Any) -> list[Record]:
    """Answer one prompt on each image, greedily, as `opdv predict` does.

    Args:
        hf_model: An export, a run folder or one of its checkpoints; or with `prompt`, any supported model.
        images: The paths of image files, PDFs or folders of them; or one such path.
        **flags: The command's flags with underscores. `box` may be four numbers.

    Returns:
        A dictionary for each image, in order, with its `image` and the `response`. A PDF has one for each
        `page`. A response that the length limit has cut has `truncated`.

    Raises:
        UserError: A flag, the model or an image is wrong.
    """
    return list(stream_predictions(hf_model, images, **flags))


def stream_predictions(
    hf_model: ImagePath, images: ImagePath | Iterable[ImagePath], **flags: Any
) -> Iterator[Record]:
    """Like `predict`, but yield each result as soon as its batch is done.

    The question, the chat options and the pixel limits default to those of training. A run folder is first
    exported to a temporary one. As this is a generator, nothing is checked until the first result is asked
    for.
    """
    given_box: str | Sequence[float] | None = flags.pop("box", None)
    box = None if given_box is None else parse_box(given_box)
    options = build_options(PredictOptions, {"hf_model": hf_model, **flags})
    pictures = find_pictures([images] if isinstance(images, str | os.PathLike) else images)

    quiet_megatron()
    from megatron_opdv.evaluation import loading
    from megatron_opdv.evaluation.answering import EMBEDDED_BATCH_SIZE, build_prompt
    from megatron_opdv.inference.usage import Usage
    from megatron_opdv.models.hub import load_prompt_builder
    from megatron_opdv.rollout.protocol import Request, Sampling

    name = options.hf_model
    usage = _usage_of(name)
    problem = _problem(options, usage)
    _warn_of_other_marks(usage, box, pictures[0])
    # Training's limit on the length applies only to training's own question.
    usual_length = usage.max_response_length if problem == usage.prompt else Usage.max_response_length
    greedy = Sampling(n=1, max_tokens=options.max_response_length or usual_length, temperature=0)
    chat = ChatOptions(
        system_prompt=usage.system_prompt if options.system_prompt is None else options.system_prompt,
        enable_thinking=options.enable_thinking or usage.enable_thinking,
    )
    limits = loading.image_limits_for(name, ImageLimits.of(vars(options)))

    with loading.open_model(name, _scratch_parent(name)) as model:
        builder = load_prompt_builder(model.folder, limits, chat)
        longest = loading.max_prompt_length(model, greedy.max_tokens)
        with closing(loading.embedded_engine(model)) as engine:
            for batch in batched(pictures, EMBEDDED_BATCH_SIZE):
                requests = []
                for index, picture in enumerate(batch):
                    prompt = build_prompt(builder, _view(picture, problem, box), picture.where, longest)
                    requests.append(Request(prompt, seed=0, row=index))
                for picture, (response,) in zip(batch, engine.generate(requests, greedy), strict=True):
                    result = picture.origin | {"response": builder.decode(response.token_ids)}
                    if response.truncated:
                        result["truncated"] = True
                    yield result


def _usage_of(name: str) -> Usage:
    """Return how the model `name` was asked in training. A run that got clearly worse is refused."""
    from megatron_opdv.evaluation.loading import is_run, run_folder
    from megatron_opdv.inference.usage import Usage, usage_of_run
    from megatron_opdv.models.hub import find_model
    from megatron_opdv.run.decline import refuse_worse_model

    if is_run(name):
        refuse_worse_model(Path(name))
        return usage_of_run(run_folder(name))
    return Usage.read(find_model(name).folder) or Usage()


def _problem(options: PredictOptions, usage: Usage) -> str:
    """Return the question to ask: --prompt, or else that of training, with one `<image>` placeholder.

    If --prompt repeats training's question, the placeholder goes where training had it.

    Raises UserError if there is no --prompt and training had no single question, or if --prompt has no text
    or several placeholders.
    """
    if options.prompt is None:
        if usage.prompt and usage.prompt_is_shared:
            return usage.prompt
        why = "was trained on several questions" if usage.prompt else "has no prompt of its own"
        raise UserError(f"{options.hf_model} {why}. Give --prompt TEXT.")

    question = options.prompt.replace(IMAGE_MARK, "").strip()
    if not question or options.prompt.count(IMAGE_MARK) > 1:
        raise UserError(f"--prompt must be some text, with at most one {IMAGE_MARK}.")
    if IMAGE_MARK in options.prompt:
        return options.prompt
    if usage.prompt and question == usage.prompt.replace(IMAGE_MARK, "").strip():
        return usage.prompt
    return f"{IMAGE_MARK}\n{options.prompt}"


def _warn_of_other_marks(usage: Usage, box: Box | None, first: Picture) -> None:
    """Warn if the model will see a red box that it was not trained with, or will miss one that it was.

    Only the `first` picture is searched for a red box that is already drawn.
    """
    if box and usage.red_box is False:
        log.warning("warning: --box draws a red box, and this model's training images had none.")
    if not box and usage.red_box and not drawn_boxes(first.load()):
        log.warning(
            "warning: this model was trained with a red box, and %s has none. See --box.", first.where
        )


def _view(picture: Picture, problem: str, box: Box | None) -> View:
    """Load a picture, draw the red `box` on it if there is one, and pair it with the question `problem`.

    An image that a processor would refuse as too small or too thin is padded with white.
    """
    image = picture.load()
    if box:
        image = with_red_box(image, box, picture.where)
    return View(problem, (pad_to_usable_size(image),))


def _scratch_parent(name: str) -> Path:
    """Return where a run is exported for the time being: beside its checkpoints, if that can be written."""
    from megatron_opdv.evaluation.loading import run_folder

    run = run_folder(name)
    return run if os.access(run, os.W_OK) else Path(tempfile.gettempdir())
