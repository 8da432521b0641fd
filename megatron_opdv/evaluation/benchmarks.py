"""The paper's six benchmarks and MMStar, read from their published parquet files."""

import base64
import binascii
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from megatron_opdv.data.types import IMAGE_MARK, Row
from megatron_opdv.errors import UserError, first_line
from megatron_opdv.evaluation.questions import Question, QuestionSet, digest
from megatron_opdv.scoring.choices import extract_choice
from megatron_opdv.scoring.options import list_options
from megatron_opdv.storage import Record


@dataclass(frozen=True)
class Asked:
    text: str
    answer: str
    options: dict[str, str]
    categories: tuple[str, ...]
    question: str = ""  # with `order`, where a question comes in several option orders
    order: str | None = None


def _text(record: Record, column: str) -> str:
    return "" if record[column] is None else str(record[column]).strip()


def _vstar(record: Record, style: str) -> Asked:
    text, ending = _text(record, "text"), "Answer with the option's letter from the given choices directly."
    prompt = text if text.endswith(ending) else f"{text}\n{ending}"
    return Asked(prompt, _text(record, "label").upper(), list_options(prompt), (_text(record, "category"),))


def _zoombench(record: Record, style: str) -> Asked:
    # The paper's code reads the first pair of columns, and the authors' converter the second.
    question, answer = (
        ("prompt", "answer") if "prompt" in record and "query" not in record else ("query", "response")
    )
    options = list_options(_text(record, question))
    kind = "multiple choice" if options else "open"
    return Asked(_text(record, question), _text(record, answer), options, (kind,))


def _hrbench(record: Record, style: str) -> Asked:
    question = _text(record, "question")
    options = {key: text for key in "ABCD" if (text := _text(record, key))}
    if style == "paper":
        prompt = f"{question} Select from the following choices." + "".join(
            f"\n({k}) {v}" for k, v in options.items()
        )
    else:
        listed = "".join(f"{key}. {text}\n" for key, text in options.items())
        ending = "Please select the correct answer from the options above. \n"
        prompt = f"Question: {question}\nOptions:\n{listed}{ending}"
    category, order = _text(record, "category"), _text(record, "cycle_category")
    return Asked(prompt, _text(record, "answer"), options, (category,), question, order)


def _mme(template: str, record: Record, style: str) -> Asked:
    listed = "\n".join(
        text for option in record["multi-choice options"] or () if (text := str(option).strip())
    )
    category = _text(record, "category")  # "Perception/Monitoring"
    categories = tuple(dict.fromkeys([category.partition("/")[0], category]))
    prompt = template.format(_text(record, "question"), listed)
    return Asked(prompt, _text(record, "answer"), list_options(listed), categories)


def _mmstar(record: Record, style: str) -> Asked:
    question = _text(record, "question").replace(" Please answer yes or no.", "")
    # Most rows list their options on one line, where an option's own text may hold "Sample A." or "B:".
    inline = re.search(r"\nOptions: A: (.*?), B: (.*?)(?:, C: (.*?))?(?:, D: (.*))?\Z", question, re.DOTALL)
    texts = zip("ABCD", inline.groups(), strict=True) if inline else list_options(question).items()
    category = _text(record, "category")
    return Asked(
        f"{question}\nAnswer with the option's letter from the given choices directly",
        _text(record, "answer"),
        {key: text for key, text in texts if text is not None},
        (category, f"{category}/{_text(record, 'l2_category')}"),
    )


_MME_EN = (
    "{} The choices are listed below:\n{}\nSelect the best answer to the above multiple-choice question "
    "based on "
    "the image. Respond with only the letter (A, B, C, D, or E) of the correct option.\nThe best answer is: "
)
_MME_CN = (
    "{} 选项如下所示:\n{}\n根据图像选择上述多项选择题的最佳答案。"
    "只需回答正确选项的字母（A, B, C, D 或 E）。\n最佳答案为： "
)


@dataclass(frozen=True)
class Benchmark:
    title: str
    repository: str
    files: str  # a pattern within it
    image_column: str
    ask: Callable[[Record, str], Asked]


_MME = "yifanzhang114/MME-RealWorld"
PAPER_BENCHMARKS = {
    "vstar": Benchmark("V*", "lmms-lab/vstar-bench", "data/test*.parquet", "image", _vstar),
    "zoombench": Benchmark("ZoomBench", "inclusionAI/ZoomBench", "data/test*.parquet", "image", _zoombench),
    "hrbench-4k": Benchmark("HR-4K", "DreamMr/HR-Bench", "hr_bench_4k.parquet", "image", _hrbench),
    "hrbench-8k": Benchmark("HR-8K", "DreamMr/HR-Bench", "hr_bench_8k.parquet", "image", _hrbench),
    "mme-realworld": Benchmark(
        "MME-RW", f"{_MME}-Lmms-eval", "data/*.parquet", "bytes", partial(_mme, _MME_EN)
    ),
    "mme-realworld-cn": Benchmark(
        "MME-RW-CN", f"{_MME}-CN-Lmms-eval", "data/*.parquet", "bytes", partial(_mme, _MME_CN)
    ),
}
# MMStar asks general questions, so it shows what a model forgot while it learnt to look at details.
BENCHMARKS = PAPER_BENCHMARKS | {
    "mmstar": Benchmark("MMStar", "Lin-Chen/MMStar", "mmstar.parquet", "image", _mmstar)
}


def open_benchmark(name: str, copy: Path | None = None, style: str = "authors") -> QuestionSet:
    """Read every question's text now, and its image when it is asked. `copy` stands in for the hub."""
    benchmark = BENCHMARKS[name]
    files = _find_files(name, copy)
    questions: list[Question] = []
    places: list[tuple[Path, int]] = []
    ids: dict[Any, int] = {}
    seen: Counter[Any] = Counter()
    for path in files:
        for place, record in enumerate(_text_records(path, name)):
            try:
                asked = benchmark.ask(record, style)
            except (KeyError, TypeError) as error:
                raise _not_this_benchmark(
                    path, name, f"column {error} is missing or of another type"
                ) from None
            if not asked.answer:
                raise UserError(f"{path}, row {place + 1}: it has no answer. Download the benchmark again.")
            options = asked.options
            if not (options and extract_choice(asked.answer, options)):
                # A letter as the answer means multiple choice, even if the options are written unusually.
                options = (
                    dict.fromkeys("ABCDE", "") if asked.answer in set("ABCDE") and name != "zoombench" else {}
                )
            # Two images may share a question's text. Its nth row in each option order is the nth image's.
            wording = (asked.question, asked.categories)
            seen[wording, asked.order] += 1
            question_id = ids.setdefault(
                len(questions) if asked.order is None else (wording, seen[wording, asked.order]), len(ids)
            )
            problem = IMAGE_MARK + asked.text.replace(IMAGE_MARK, "").lstrip()
            questions.append(
                Question(len(questions), problem, (asked.answer,), options, question_id, asked.categories)
            )
            places.append((path, place))
    if not questions:
        raise UserError(f"{files[0]} has no rows. Download the benchmark again.")

    def read(wanted: Sequence[Question]) -> Iterator[Row]:
        for path in files:
            here = {places[q.row][1]: q for q in wanted if places[q.row][0] == path}
            for place, image in _images(path, benchmark.image_column, set(here)):
                question = here[place]
                yield Row(
                    question.row,
                    f"{path}, row {place + 1}",
                    question.problem,
                    (image,),
                    answer=question.answer,
                )

    fingerprint = digest(
        [[path.stat().st_size for path in files], *((q.problem, q.answer) for q in questions)]
    )
    return QuestionSet(name, benchmark.title, name.partition("-")[0], questions, fingerprint, read)


def _find_files(name: str, copy: Path | None) -> list[Path]:
    benchmark = BENCHMARKS[name]
    if copy is None:
        from huggingface_hub import snapshot_download

        try:
            copy = Path(
                snapshot_download(benchmark.repository, repo_type="dataset", allow_patterns=[benchmark.files])
            )
        except Exception as error:  # The hub client raises its own, httpx's and the system's.
            reason = first_line(error)
            raise UserError(
                f"cannot download {benchmark.repository} ({reason}). Run `hf download --repo-type dataset "
                f"{benchmark.repository} --local-dir DIR` where the hub is in reach, and pass --benchmark "
                f"{name}=DIR."
            ) from None
    if copy.is_file():
        return [copy]
    files = sorted(copy.glob(benchmark.files)) or sorted(copy.glob(Path(benchmark.files).name))
    if not files:
        raise UserError(
            f"--benchmark {name}: there is no {copy / benchmark.files}. "
            f"Give a copy of {benchmark.repository}."
        )
    # A download that stopped between shards would otherwise pass for the whole benchmark.
    total = files[0].stem.rpartition("-of-")[2].partition("-")[0]
    if "-of-" in files[0].stem and total.isdecimal() and len(files) < int(total):
        raise UserError(
            f"--benchmark {name}: {copy} has {len(files)} of {int(total)} files. Download the rest."
        )
    return files


def _not_this_benchmark(path: Path, name: str, reason: str) -> UserError:
    return UserError(
        f"--benchmark {name}: cannot use {path}: {reason}. "
        f"Give the parquet files of {BENCHMARKS[name].repository}."
    )


def _text_records(path: Path, name: str) -> list[Record]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path) as file:
            columns, image = file.schema_arrow.names, BENCHMARKS[name].image_column
            if image not in columns:
                raise _not_this_benchmark(path, name, f"column {image!r} is missing")
            return file.read(
                [column for column in columns if column not in (image, "crop_image")]
            ).to_pylist()
    except (OSError, pa.ArrowException) as error:
        raise _not_this_benchmark(path, name, str(error).strip().rstrip(".")) from None


def _images(path: Path, column: str, wanted: set[int]) -> Iterator[tuple[int, bytes]]:
    """Streams: one file can hold several gigabytes of images."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            start = 0
            for group in range(file.num_row_groups):
                places = range(start, start := start + file.metadata.row_group(group).num_rows)
                if not wanted.isdisjoint(places):
                    batches = file.iter_batches(1, row_groups=[group], columns=[column], use_threads=False)
                    for place, batch in zip(places, batches, strict=True):
                        if place in wanted:
                            yield place, _image_bytes(batch[0][0].as_py())
    except (OSError, pa.ArrowException) as error:
        raise UserError(f"{path} is damaged ({error}). Download the benchmark again.") from None


def _image_bytes(cell: Any) -> bytes:
    """A cell that is no image gives empty bytes; decoding them then fails with the row's number."""
    if isinstance(cell, dict):
        cell = cell.get("bytes")
    try:
        return base64.b64decode(cell) if isinstance(cell, str) else cell if isinstance(cell, bytes) else b""
    except (binascii.Error, ValueError):
        return b""
