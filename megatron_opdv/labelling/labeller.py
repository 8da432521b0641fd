"""Has a model write questions on each crop, and keeps those that it answers consistently there."""

import random
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace

from megatron_opdv.config.servers import ServerOptions
from megatron_opdv.config.settings import ImageLimits
from megatron_opdv.data.prompts import PromptBuilder
from megatron_opdv.data.types import IMAGE_MARK, Prompt, Row
from megatron_opdv.data.views import Sample, original_view, positive_view
from megatron_opdv.evaluation import loading
from megatron_opdv.evaluation.answering import build_prompt
from megatron_opdv.labelling.drafts import Region
from megatron_opdv.labelling.photos import Remark
from megatron_opdv.labelling.questions import (
    BRIEFLY,
    GIVES_AWAY,
    PLAIN_QUESTION,
    RED_BOX,
    gives_away,
    problem_of,
)
from megatron_opdv.models.hub import HfModel, load_prompt_builder
from megatron_opdv.rollout.protocol import Engine, Request, Sampling
from megatron_opdv.scoring.answers import exact_match, is_correct
from megatron_opdv.scoring.text import answer_text

WRITE = (
    "Write one short question about what is inside the red box. "
    'The question must contain the words "the red box" and must not contain its answer.'
)
QUESTIONS, ANSWERS, AGREEING = 3, 4, 3  # as in "Zooming without Zooming"
MAX_TOKENS, TEMPERATURE = 32, 0.7
SEVERAL_PLACES = "questions that do not name the red box, and so fit several places"
_BATCH_BYTES = 2**30  # of the processor's pixels
_EMBEDDED_BATCH = 16


@dataclass(frozen=True)
class Labeller:
    name: str  # of the model
    builder: PromptBuilder
    engine: Callable[[Prompt], Engine]  # first called when there is something to ask
    longest_prompt: int
    seed: int
    batch_size: int
    keep_pixels: bool = True  # a server gets the image itself

    def ask(self, regions: Sequence[Region], problem: str | None) -> None:
        """Give each region the rows that pass; without `problem`, the model writes the questions."""
        asked = [(region, problem) for region in regions] if problem else list(self._write(regions))
        kept = []
        replies = self._generate(asked, Sampling(ANSWERS, MAX_TOKENS, TEMPERATURE), zoom=True)
        for (region, text), answers in zip(asked, replies, strict=True):
            answer = _agreed(answers)
            detail = f"{region.where}: {text.replace(IMAGE_MARK, '').strip()!r}"
            if answer is None:
                region.left_out.append(
                    Remark("questions whose answers on the crop disagree", f"{detail}, {answers}")
                )
            elif gives_away(text, answer):
                region.left_out.append(Remark(GIVES_AWAY, f"{detail}, {answer!r}"))
            elif any(exact_match(answer, str(row["answer"])) for row in region.rows):
                region.left_out.append(
                    Remark("questions that repeat another's answer", f"{detail}, {answer!r}")
                )
            else:
                region.rows.append({"problem": text, "answer": answer, "model_labelled": self.name})
                kept.append((region, text, region.rows[-1]))
        replies = self._generate([each[:2] for each in kept], Sampling(1, MAX_TOKENS, 0.0), zoom=False)
        for (_, text, row), (response,) in zip(kept, replies, strict=True):
            row["needs_zoom"] = not is_correct(response or "", str(row["answer"]), text)

    def _write(self, regions: Sequence[Region]) -> Iterator[tuple[Region, str]]:
        asked = [(region, problem_of(WRITE)) for region in regions]
        replies = self._generate(asked, Sampling(QUESTIONS, MAX_TOKENS, TEMPERATURE), zoom=True, whole=False)
        for region, texts in zip(regions, replies, strict=True):
            questions = []
            for text in texts:
                found = re.match(r"[\"*]*(?:Question:[* ]*)?([^\n?<>]+\?)", answer_text(text or ""))
                if found and RED_BOX.search(found[1]):
                    questions.append(found[1] + BRIEFLY)
                else:
                    reason = SEVERAL_PLACES if found else "replies that hold no question"
                    region.left_out.append(Remark(reason, f"{region.where}: {text!r}"))
            for question in dict.fromkeys(questions or [PLAIN_QUESTION]):
                yield region, problem_of(question)

    def _generate(
        self, asked: Sequence[tuple[Region, str]], sampling: Sampling, *, zoom: bool, whole: bool = True
    ) -> Iterator[list[str | None]]:
        """Each one's responses, on the teacher's view or the student's. With `whole`, a cut one is None."""
        batch: list[Request] = []
        for place, (region, text) in enumerate(asked):
            sample = Sample(
                Row(index=place, where=region.where, problem=text, images=(region.image,), bbox=region.bbox)
            )
            view = positive_view("zoom", sample) if zoom else original_view(sample)
            prompt = build_prompt(self.builder, view, region.where, self.longest_prompt)
            # From the region alone, so that a resumed job draws what an unbroken one does.
            seed = random.Random(f"{self.seed}/{region.image.name}/{text}").getrandbits(62)
            batch.append(Request(prompt if self.keep_pixels else replace(prompt, pixels={}), seed, place))
            held = sum(tensor.nbytes for request in batch for tensor in request.prompt.pixels.values())
            if len(batch) == self.batch_size or held > _BATCH_BYTES or place + 1 == len(asked):
                for responses in self.engine(prompt).generate(batch, sampling):
                    yield [
                        None if whole and each.truncated else self.builder.decode(each.token_ids)
                        for each in responses
                    ]
                batch = []


@contextmanager
def open_labeller(
    model: HfModel, limits: ImageLimits, servers: ServerOptions | None, seed: int
) -> Iterator[Labeller]:
    builder = load_prompt_builder(model.folder, limits)
    started: list[Engine] = []

    def start(prompt: Prompt) -> Engine:
        if not servers:
            return stack.enter_context(closing(loading.embedded_engine(model)))
        from megatron_opdv.rollout.vllm.engine import VllmEngine

        client = stack.enter_context(closing(VllmEngine(servers, model, builder)))
        client.check(prompt)
        return client

    def engine(prompt: Prompt) -> Engine:
        if not started:
            started.append(start(prompt))
        return started[0]

    longest = model.config.text_config.max_position_embeddings - MAX_TOKENS
    batch_size = servers.concurrency * len(servers.urls) if servers else _EMBEDDED_BATCH
    with ExitStack() as stack:
        yield Labeller(model.name, builder, engine, longest, seed, batch_size, keep_pixels=not servers)


def _agreed(responses: Sequence[str | None]) -> str | None:
    stated = (re.sub(r"(?i)^answer:", "", answer_text(text or "")) for text in responses)
    answers = [each.removesuffix(".").strip() for each in stated if any(map(str.isalnum, each))]
    return next(
        (one for one in answers if sum(exact_match(other, one) for other in answers) >= AGREEING), None
    )
