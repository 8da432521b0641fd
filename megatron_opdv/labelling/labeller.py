"""Has a model write questions on each crop, and keeps those that it answers consistently there.

A region is a place in a photo, marked by a red box, and its crop is that part of the photo enlarged. A
`problem` is a question with an `<image>` placeholder. A row is one training example, and a `Remark` tells the
user why a question gave none. The engine generates text: the "embedded" one in this process, or else vLLM
servers.
"""

import random
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

from megatron_opdv.config.servers import ServerOptions
from megatron_opdv.config.topics import ImageLimits
from megatron_opdv.data.prompts import PromptBuilder
from megatron_opdv.data.types import IMAGE_MARK, Prompt, Row
from megatron_opdv.data.views import Sample, original_view, positive_view
from megatron_opdv.evaluation import loading
from megatron_opdv.evaluation.answering import build_prompt
from megatron_opdv.labelling.drafts import Region
from megatron_opdv.labelling.photos import Remark
from megatron_opdv.labelling.questions import (
    ANSWER_BRIEFLY,
    DEFAULT_QUESTION,
    GIVES_AWAY,
    RED_BOX,
    gives_away,
    problem_of,
)
from megatron_opdv.models.hub import HfModel, load_prompt_builder
from megatron_opdv.rollout.protocol import Engine, Request, Response, Sampling
from megatron_opdv.scoring.answers import exact_match, is_correct
from megatron_opdv.scoring.text import answer_text
from megatron_opdv.storage import Record

WRITE_QUESTION = (
    "Write one short question about what is inside the red box. "
    'The question must contain the words "the red box" and must not contain its answer.'
)
# These three counts are those of "Zooming without Zooming".
QUESTIONS_PER_REGION = 3
ANSWERS_PER_QUESTION = 4
MIN_AGREEING_ANSWERS = 3
MAX_TOKENS = 32
TEMPERATURE = 0.7
SEVERAL_PLACES = "questions that do not name the red box, and so fit several places"

_MAX_BATCH_BYTES = 2**30  # of the processor's pixels
_EMBEDDED_BATCH_SIZE = 16
_WRITTEN_QUESTION = re.compile(
    r"""
    ["*]* (?:Question:[* ]*)?       # **Question:**
    (?P<question> [^\n?<>]+ \? )    # What is in the red box?
    """,
    re.VERBOSE,
)
_ANSWER_HEADING = re.compile(r"^answer:", re.IGNORECASE)


class _Query(NamedTuple):
    """One thing to ask about one region."""

    region: Region
    problem: str


@dataclass(frozen=True)
class Labeller:
    """A model that gives regions their questions and answers.

    Attributes:
        model_name: As rows store it in `model_labelled`.
        builder: The model's tokenizer and image processor.
        get_engine: Returns the engine. Its first call starts it, and checks servers with that prompt.
        max_prompt_length: In tokens.
        seed: Of all samples.
        batch_size: The most requests that the engine gets at once.
        keep_pixels: Whether prompts carry the processor's pixels. A server gets the image itself.
    """

    model_name: str
    builder: PromptBuilder
    get_engine: Callable[[Prompt], Engine]
    max_prompt_length: int
    seed: int
    batch_size: int
    keep_pixels: bool = True

    def ask(self, regions: Sequence[Region], problem: str | None) -> None:
        """Add a row to each region for each question that the model answers consistently on the crop.

        Every other question gets a remark. A row's `needs_zoom` says whether the model answers it wrongly
        when it sees the whole image.

        Args:
            problem: The question for every region. Without it, the model writes them.
        """
        queries = (
            [_Query(region, problem) for region in regions] if problem else self._write_questions(regions)
        )
        kept_queries = []
        kept_rows = []
        sampling = Sampling(n=ANSWERS_PER_QUESTION, max_tokens=MAX_TOKENS, temperature=TEMPERATURE)
        for query, responses in zip(queries, self._generate(queries, sampling, on_crop=True), strict=True):
            answer = _agreed_answer(responses)
            rejection = _rejection(query, answer, responses)
            if rejection:
                query.region.left_out.append(rejection)
                continue
            row: Record = {"problem": query.problem, "answer": answer, "model_labelled": self.model_name}
            query.region.rows.append(row)
            kept_queries.append(query)
            kept_rows.append(row)

        greedy = Sampling(n=1, max_tokens=MAX_TOKENS, temperature=0.0)
        on_whole_image = self._generate(kept_queries, greedy, on_crop=False)
        for row, (response,) in zip(kept_rows, on_whole_image, strict=True):
            row["needs_zoom"] = not is_correct(response or "", row["answer"], row["problem"])

    def _write_questions(self, regions: Sequence[Region]) -> list[_Query]:
        """Have the model write questions on each crop. A region with no usable one gets the default."""
        requests = [_Query(region, problem_of(WRITE_QUESTION)) for region in regions]
        sampling = Sampling(n=QUESTIONS_PER_REGION, max_tokens=MAX_TOKENS, temperature=TEMPERATURE)
        replies = self._generate(requests, sampling, on_crop=True, keep_truncated=True)
        queries = []
        for region, texts in zip(regions, replies, strict=True):
            questions = _usable_questions(region, texts) or [DEFAULT_QUESTION]
            queries += [_Query(region, problem_of(question)) for question in dict.fromkeys(questions)]
        return queries

    def _generate(
        self, queries: Sequence[_Query], sampling: Sampling, *, on_crop: bool, keep_truncated: bool = False
    ) -> Iterator[list[str | None]]:
        """Yield the texts of each query's responses.

        Args:
            on_crop: Whether the model sees the teacher's crop, rather than the student's whole image.
            keep_truncated: Whether to keep a response that reached the token limit. Otherwise it is None.
        """
        batch: list[Request] = []
        batch_bytes = 0
        for index, query in enumerate(queries):
            prompt = self._prompt(query, index, on_crop)
            # The seed does not depend on the batch, so a resumed job samples what an unbroken one does.
            seed = random.Random(f"{self.seed}/{query.region.image.name}/{query.problem}").getrandbits(62)
            sent = prompt if self.keep_pixels else replace(prompt, pixels={})
            batch.append(Request(sent, seed, index))
            batch_bytes += sum(tensor.nbytes for tensor in sent.pixels.values())

            is_last = index + 1 == len(queries)
            if is_last or len(batch) == self.batch_size or batch_bytes > _MAX_BATCH_BYTES:
                for responses in self.get_engine(prompt).generate(batch, sampling):
                    yield [self._decode(response, keep_truncated) for response in responses]
                batch = []
                batch_bytes = 0

    def _prompt(self, query: _Query, index: int, on_crop: bool) -> Prompt:
        """Build a query's prompt, with the crop of its region if `on_crop`, and else with the whole image."""
        region = query.region
        row = Row(
            index=index, where=region.where, problem=query.problem, images=(region.image,), bbox=region.bbox
        )
        sample = Sample(row)
        view = positive_view("zoom", sample) if on_crop else original_view(sample)
        return build_prompt(self.builder, view, region.where, self.max_prompt_length)

    def _decode(self, response: Response, keep_truncated: bool) -> str | None:
        """Return a response's text, or None if it reached the token limit and `keep_truncated` is not set."""
        if response.truncated and not keep_truncated:
            return None
        return self.builder.decode(response.token_ids)


@contextmanager
def open_labeller(
    model: HfModel, limits: ImageLimits, servers: ServerOptions | None, seed: int
) -> Iterator[Labeller]:
    """Yield a labeller, and close its engine afterwards. No weights load until there is something to ask."""
    builder = load_prompt_builder(model.folder, limits)
    engine: Engine | None = None

    def start(prompt: Prompt) -> Engine:
        """Load the embedded engine, or else connect to the vLLM servers and check them with `prompt`."""
        if not servers:
            return stack.enter_context(closing(loading.embedded_engine(model)))
        from megatron_opdv.rollout.vllm.engine import VllmEngine

        client = stack.enter_context(closing(VllmEngine(servers, model, builder)))
        client.check(prompt)
        return client

    def get_engine(prompt: Prompt) -> Engine:
        """Return the engine, and start it at the first call."""
        nonlocal engine
        if engine is None:
            engine = start(prompt)
        return engine

    with ExitStack() as stack:
        yield Labeller(
            model_name=model.name,
            builder=builder,
            get_engine=get_engine,
            max_prompt_length=model.config.text_config.max_position_embeddings - MAX_TOKENS,
            seed=seed,
            batch_size=servers.concurrency * len(servers.urls) if servers else _EMBEDDED_BATCH_SIZE,
            keep_pixels=not servers,
        )


def _usable_questions(region: Region, replies: Sequence[str | None]) -> list[str]:
    """Return the model's replies that are questions about the red box, each with ANSWER_BRIEFLY appended.

    Each other reply adds a remark to `region.left_out`.
    """
    questions = []
    for reply in replies:
        match = _WRITTEN_QUESTION.match(answer_text(reply or ""))
        if match and RED_BOX.search(match["question"]):
            questions.append(match["question"] + ANSWER_BRIEFLY)
        else:
            reason = SEVERAL_PLACES if match else "replies that hold no question"
            region.left_out.append(Remark(reason, f"{region.where}: {reply!r}"))
    return questions


def _agreed_answer(responses: Sequence[str | None]) -> str | None:
    """Return the first answer that at least MIN_AGREEING_ANSWERS of the responses give, or None.

    A response that is None (it was cut off), or has no letter or digit, gives no answer. `answer_text` drops
    any thinking, and takes the content of an answer tag or box.
    """
    answers = []
    for response in responses:
        stated = _ANSWER_HEADING.sub("", answer_text(response or ""))
        if any(character.isalnum() for character in stated):
            answers.append(stated.removesuffix(".").strip())
    for answer in answers:
        if sum(exact_match(other, answer) for other in answers) >= MIN_AGREEING_ANSWERS:
            return answer
    return None


def _rejection(query: _Query, answer: str | None, responses: Sequence[str | None]) -> Remark | None:
    """Return why a question gives no row, or None if it gives one.

    `answer` is what its `responses` on the crop agree on, or None. A question is also rejected if it holds
    its answer, or if its region already has a row with that answer.
    """
    question = query.problem.replace(IMAGE_MARK, "").strip()
    detail = f"{query.region.where}: {question!r}"
    if answer is None:
        return Remark("questions whose answers on the crop disagree", f"{detail}, {responses}")
    if gives_away(query.problem, answer):
        return Remark(GIVES_AWAY, f"{detail}, {answer!r}")
    if any(exact_match(answer, str(row["answer"])) for row in query.region.rows):
        return Remark("questions that repeat another's answer", f"{detail}, {answer!r}")
    return None
