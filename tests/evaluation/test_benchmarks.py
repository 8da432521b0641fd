from fnmatch import fnmatch

import pyarrow.parquet as pq
import pytest

from megatron_opdv.data.images import load_image
from megatron_opdv.errors import UserError
from megatron_opdv.evaluation.benchmarks import open_benchmark
from tests.evaluation.benchmark_files import VSTAR_ENDING, mmstar, write, write_all, zoombench

pytestmark = pytest.mark.fast


@pytest.fixture
def copies(tmp_path):
    return write_all(tmp_path) | {"mmstar": mmstar(tmp_path / "mmstar")}


@pytest.mark.parametrize(
    ("name", "style", "row", "prompt"),
    [
        (
            "vstar",
            "authors",
            0,
            f"What is the glove made of?\n(A) rubber\n(B) cotton\n(C) kevlar\n(D) leather\n{VSTAR_ENDING}",
        ),
        ("vstar", "authors", 3, f"Is the dog left or right of the van?\n(A) left\n(B) right\n{VSTAR_ENDING}"),
        (
            "mmstar",
            "authors",
            2,
            "Which part is the root?\nOptions: A: c, B: D, C: b, D: A\n"
            "Answer with the option's letter from the given choices directly",
        ),
        ("zoombench", "authors", 1, "How many bolts are there?"),
        (
            "hrbench-4k",
            "authors",
            1,
            "Question: What is on the flag?\nOptions:\nA. tree\nB. star\nC. moon\nD. sun\n"
            "Please select the correct answer from the options above. \n",
        ),
        (
            "hrbench-8k",
            "paper",
            8,
            "Who is nearer? Select from the following choices.\n(A) star\n(B) moon\n(C) sun\n(D) tree",
        ),
        (
            "mme-realworld",
            "authors",
            4,
            "What colour is the roof? The choices are listed below:\n(A) red\n(B) blue\n(C) grey\n(D) white\n"
            "(E) The image does not feature the object.\nSelect the best answer to the above multiple-choice "
            "question based on the image. Respond with only the letter (A, B, C, D, or E) of the correct "
            "option.\nThe best answer is: ",
        ),
        (
            "mme-realworld-cn",
            "authors",
            0,
            "屋顶是什么颜色？ 选项如下所示:\n（A）红色\n（B）蓝色\n（C）灰色\n（D）白色\n"
            "（E）图像中没有该物体\n根据图像选择上述多项选择题的最佳答案。"
            "只需回答正确选项的字母（A, B, C, D 或 E）。\n最佳答案为： ",
        ),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_prompts_are_the_published_ones(copies, name, style, row, prompt):
    assert open_benchmark(name, copies[name], style).questions[row].problem == "<image>" + prompt


def test_any_subset_of_rows_gets_its_own_images(copies):
    for name, folder in copies.items():
        questions = open_benchmark(name, folder)
        for wanted in (questions.questions, questions.questions[1::3], questions.questions[-1:]):
            shades = [
                (row.index, load_image(row.images[0]).getpixel((0, 0))[0]) for row in questions.read(wanted)
            ]
            assert shades == [(question.row, question.row) for question in wanted]


def test_zoombench_reads_under_its_authors_column_names_too(copies, tmp_path):
    other = zoombench(tmp_path / "other", ("prompt", "answer"))
    assert (
        open_benchmark("zoombench", other).questions
        == open_benchmark("zoombench", copies["zoombench"]).questions
    )


def test_mmstars_options_are_read_in_both_layouts(copies):
    assert [list(q.options.values()) for q in open_benchmark("mmstar", copies["mmstar"]).questions[1:]] == [
        ["sample B", "neither", "sample A.", "both, at first"],
        ["c", "D", "b", "A"],
        ["30°", "45°", "60°", "90°"],
        ["a dog", "a cat", "a hen"],
    ]


def test_a_limit_keeps_all_orders_of_a_question_and_grows_by_adding(copies):
    questions = open_benchmark("hrbench-4k", copies["hrbench-4k"])
    assert [question.id for question in questions.questions] == [0] * 4 + [1] * 4 + [2] * 4
    one, two, all_rows = ({q.row for q in questions.limited(count).questions} for count in (1, 2, None))
    assert (len(one), len(two), len(all_rows)) == (4, 8, 12) and one < two


def test_the_hub_is_asked_for_that_benchmark_alone(copies, monkeypatch):
    def download(repository, repo_type, allow_patterns):
        assert (repository, repo_type) == ("DreamMr/HR-Bench", "dataset")
        published = ["hr_bench_4k.parquet", "hr_bench_8k.parquet", "hr_bench_8k.tsv"]
        assert [f for f in published if any(fnmatch(f, p) for p in allow_patterns)] == ["hr_bench_8k.parquet"]
        return copies["hrbench-8k"]

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert len(open_benchmark("hrbench-8k").questions) == 12


def test_without_the_hub_the_message_says_how_to_bring_a_copy(monkeypatch):
    def download(*_, **__):
        raise OSError("offline")

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    with pytest.raises(UserError, match=r"offline.*hf download.*--benchmark vstar=DIR"):
        open_benchmark("vstar")


def test_a_wrong_or_broken_copy_is_named(copies, tmp_path):
    with pytest.raises(UserError, match=r"there is no .*hr_bench_4k.parquet"):
        open_benchmark("hrbench-4k", copies["vstar"])
    with pytest.raises(UserError, match="column 'text' is missing"):
        open_benchmark("vstar", copies["zoombench"])
    with pytest.raises(UserError, match="column 'bytes' is missing"):
        open_benchmark("mme-realworld", copies["vstar"])
    (copies["mme-realworld"] / "data/train-00001-of-00002.parquet").unlink()
    with pytest.raises(UserError, match="has 1 of 2 files"):
        open_benchmark("mme-realworld", copies["mme-realworld"])
    path = copies["vstar"] / "data/test-00000-of-00001.parquet"
    write(tmp_path / "blank.parquet", [row | {"label": None} for row in pq.read_table(path).to_pylist()])
    with pytest.raises(UserError, match="row 1: it has no answer"):
        open_benchmark("vstar", tmp_path / "blank.parquet")
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(UserError, match=r"cannot use .*test-00000"):
        open_benchmark("vstar", copies["vstar"])
