"""The paper's six benchmarks and MMStar: where each is published, and how its records become questions.

Each `_parse_*` function takes a parquet record and a `style` from PROMPT_STYLES. Only HR-Bench's wording
depends on the style.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from megatron_opdv.scoring.options import list_options
from megatron_opdv.storage import Record

PROMPT_STYLES = ("authors", "paper")  # each benchmark's own wording, or that of the OPD-V paper's code

_MME_EN_TEMPLATE = (
    "{} The choices are listed below:\n{}\n"
    "Select the best answer to the above multiple-choice question based on the image. "
    "Respond with only the letter (A, B, C, D, or E) of the correct option.\nThe best answer is: "
)
_MME_CN_TEMPLATE = (
    "{} 选项如下所示:\n{}\n根据图像选择上述多项选择题的最佳答案。"
    "只需回答正确选项的字母（A, B, C, D 或 E）。\n最佳答案为： "
)
# Most of MMStar's rows list their options on one line, where an option's text may hold "Sample A." or "B:".
_MMSTAR_OPTIONS = re.compile(r"\nOptions: A: (.*?), B: (.*?)(?:, C: (.*?))?(?:, D: (.*))?\Z", re.DOTALL)


@dataclass(frozen=True)
class Item:
    """The text of one record of a benchmark."""

    prompt: str
    answer: str
    options: dict[str, str]  # each option's text by its letter
    categories: tuple[str, ...]
    # Only where a question is asked in several option orders: its text without options, and which order.
    question: str = ""
    order: str | None = None


@dataclass(frozen=True)
class Benchmark:
    """A published benchmark, stored as parquet files."""

    title: str
    repository: str  # a data set on the Hugging Face hub
    files: str  # a glob pattern within it
    image_column: str
    parse: Callable[[Record, str], Item]  # takes a record, and one of PROMPT_STYLES


def _text(record: Record, column: str) -> str:
    """Return a cell as stripped text, which is empty for a null."""
    value = record[column]
    return "" if value is None else str(value).strip()


def _parse_vstar(record: Record, style: str) -> Item:
    """Turn a record of V* Bench into a question. Its text lists the options; `style` has no effect."""
    instruction = "Answer with the option's letter from the given choices directly."
    prompt = _text(record, "text")
    if not prompt.endswith(instruction):
        prompt += f"\n{instruction}"
    return Item(
        prompt=prompt,
        answer=_text(record, "label").upper(),
        options=list_options(prompt),
        categories=(_text(record, "category"),),
    )


def _parse_zoombench(record: Record, style: str) -> Item:
    """Turn a record of ZoomBench into an open or a multiple-choice question. `style` has no effect."""
    # The paper's code reads the first pair of columns, and the authors' converter the second.
    if "prompt" in record and "query" not in record:
        prompt = _text(record, "prompt")
        answer = _text(record, "answer")
    else:
        prompt = _text(record, "query")
        answer = _text(record, "response")
    options = list_options(prompt)
    category = "multiple choice" if options else "open"
    return Item(prompt, answer, options, (category,))


def _parse_hrbench(record: Record, style: str) -> Item:
    """Turn a record of HR-Bench into a question, worded as by the OPD-V "paper" or by its "authors".

    The benchmark asks each question in several records, with its options in different orders.
    """
    question = _text(record, "question")
    options = {letter: _text(record, letter) for letter in "ABCD" if _text(record, letter)}
    if style == "paper":
        choices = "".join(f"\n({letter}) {text}" for letter, text in options.items())
        prompt = f"{question} Select from the following choices.{choices}"
    else:
        choices = "".join(f"{letter}. {text}\n" for letter, text in options.items())
        instruction = "Please select the correct answer from the options above. \n"
        prompt = f"Question: {question}\nOptions:\n{choices}{instruction}"
    return Item(
        prompt=prompt,
        options=options,
        categories=(_text(record, "category"),),
        question=question,
        order=_text(record, "cycle_category"),
        answer=_text(record, "answer"),
    )


def _parse_mme(template: str, record: Record, style: str) -> Item:
    """Turn a record of MME-RealWorld into a question. `template` is its English or Chinese wording."""
    lines = [str(option).strip() for option in record["multi-choice options"] or ()]
    choices = "\n".join(line for line in lines if line)
    category = _text(record, "category")  # such as "Perception/Monitoring"
    task = category.partition("/")[0]
    return Item(
        prompt=template.format(_text(record, "question"), choices),
        answer=_text(record, "answer"),
        options=list_options(choices),
        categories=(task,) if task == category else (task, category),
    )


def _parse_mmstar(record: Record, style: str) -> Item:
    """Turn a record of MMStar into a question. Its text lists the options, on one line or on several."""
    question = _text(record, "question").replace(" Please answer yes or no.", "")
    inline = _MMSTAR_OPTIONS.search(question)
    if inline:
        texts = zip("ABCD", inline.groups(), strict=True)
        options = {letter: text for letter, text in texts if text is not None}
    else:
        options = list_options(question)
    category = _text(record, "category")
    return Item(
        prompt=f"{question}\nAnswer with the option's letter from the given choices directly",
        answer=_text(record, "answer"),
        options=options,
        categories=(category, f"{category}/{_text(record, 'l2_category')}"),
    )


PAPER_BENCHMARKS = {
    "vstar": Benchmark("V*", "lmms-lab/vstar-bench", "data/test*.parquet", "image", _parse_vstar),
    "zoombench": Benchmark(
        "ZoomBench", "inclusionAI/ZoomBench", "data/test*.parquet", "image", _parse_zoombench
    ),
    "hrbench-4k": Benchmark("HR-4K", "DreamMr/HR-Bench", "hr_bench_4k.parquet", "image", _parse_hrbench),
    "hrbench-8k": Benchmark("HR-8K", "DreamMr/HR-Bench", "hr_bench_8k.parquet", "image", _parse_hrbench),
    "mme-realworld": Benchmark(
        title="MME-RW",
        repository="yifanzhang114/MME-RealWorld-Lmms-eval",
        files="data/*.parquet",
        image_column="bytes",
        parse=partial(_parse_mme, _MME_EN_TEMPLATE),
    ),
    "mme-realworld-cn": Benchmark(
        title="MME-RW-CN",
        repository="yifanzhang114/MME-RealWorld-CN-Lmms-eval",
        files="data/*.parquet",
        image_column="bytes",
        parse=partial(_parse_mme, _MME_CN_TEMPLATE),
    ),
}
BENCHMARKS = {
    **PAPER_BENCHMARKS,
    # MMStar asks general questions, so it shows what a model forgot while it learnt to look at details.
    "mmstar": Benchmark("MMStar", "Lin-Chen/MMStar", "mmstar.parquet", "image", _parse_mmstar),
}
