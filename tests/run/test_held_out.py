"""No score is of a row that was trained on, or of rows that have since changed."""

import pytest

from megatron_opdv.config.parser import parse_settings
from megatron_opdv.errors import UserError
from megatron_opdv.training.planning.plan import plan_dry_run
from tests.data.samples import noise, write_jsonl
from tests.processes import Forked, lines
from tests.test_cases import CASES


def write_rows(path, seeds, **columns):
    """Write a row for each seed, which gives its image and is its answer. A column has a value a row."""
    records = []
    for index, seed in enumerate(seeds):
        image = f"{path.stem}_{seed}.png"
        noise(40, 32, seed).save(path.with_name(image))
        record = {"problem": "What?", "bbox": [2, 3, 22, 19], "images": [image], "answer": str(seed)}
        for name, values in columns.items():
            record[name] = values[index]
        records.append(record)
    return write_jsonl(path, records)


def answers_of(plan):
    """Return the set of the training rows' answers, and that of the held-out rows' if there are any."""
    answers = []
    for checked in plan.data.checked_sets:
        answers.append({int(checked.rows[row].answer) for row in checked.lengths})
    return answers


@pytest.fixture
def planned(flags, tmp_path):
    """planned(flags...) is the plan of a dry run with these further flags."""

    def plan(*more):
        return plan_dry_run(parse_settings(flags(tmp_path / "planned", "--dry-run", *more)))

    return plan


def test_one_file_on_both_sides_is_refused(planned, rows):
    with pytest.raises(UserError, match="5 of 5 held-out rows have an image that --data-path trains on"):
        planned("--valid-data-path", rows)


def test_one_folder_on_both_sides_is_kept_apart(planned):
    folder = CASES / "stress/trainset_testset"
    data = planned("--data-path", folder, "--valid-data-path", folder).data
    names = [[file.path.name for file in checked.rows.files] for checked in data.checked_sets]
    assert names == [["trainset.jsonl"], ["testset.jsonl"]]


def test_a_copy_of_a_training_image_is_not_scored(planned, tmp_path, caplog):
    paths = "--data-path", write_rows(tmp_path / "a.jsonl", [0, 1, 2])
    plan = planned(*paths, "--valid-data-path", write_rows(tmp_path / "b.jsonl", [2, 3]))
    assert answers_of(plan) == [{0, 1, 2}, {3}] and "1 of 2 held-out rows" in caplog.text


def test_a_split_column_is_kept(planned, tmp_path):
    path = write_rows(tmp_path / "a.jsonl", range(4), split=["train", "val", "test", "train"])
    assert answers_of(planned("--data-path", path)) == [{0, 3}]
    assert answers_of(planned("--data-path", path, "--split=50,50")) == [{0, 3}, {1}]
    assert answers_of(planned("--data-path", path, "--valid-data-path", path)) == [{0, 3}, {1}]


def test_a_grown_file_or_another_split_scores_no_trained_row(flags, planned, tmp_path):
    path = write_rows(tmp_path / "a.jsonl", range(20))
    run = tmp_path / "run"
    Forked("train", *flags(run, "--data-path", path, "--split=70,30", "--train-iters=1")).ends()
    held_out = {int(record["answer"]) for record in lines(run / "validation/step_000001.jsonl")}

    write_rows(path, [20, *range(20)])
    evaluation = "--data-path", path, "--output", tmp_path / "eval", "--max-response-length=2"
    Forked("eval", "--hf-model", run, "--split=40,60", *evaluation).ends()
    (responses,) = (tmp_path / "eval").glob("*/*.jsonl")
    assert {int(record["answer"]) for record in lines(responses)} - {20} == held_out
    plan = planned("--data-path", path, "--split=40,60", "--load", run)
    assert answers_of(plan)[1] - {20} == held_out

    Forked("export", "--load", run, "--output", tmp_path / "hf").ends()
    assert "Give --split 70,30" in Forked(
        "eval", "--hf-model", tmp_path / "hf", "--split=40,60", *evaluation
    ).ends(2)


def test_new_held_out_rows_are_scored_again_from_step_0(flags, tmp_path):
    run = tmp_path / "run"
    path = write_rows(tmp_path / "b.jsonl", [7, 8])
    more = "--train-iters=2", "--eval-interval=1", "--keep-best-checkpoint", "--valid-data-path", path
    Forked("train", *flags(run, *more)).ends()
    write_rows(path, [9, 10, 11])
    assert "the held-out rows have changed" in Forked("train", *flags(run, *more)).ends()
    scored = {file.name: len(lines(file)) for file in run.glob("validation/*.jsonl")}
    assert scored == {"step_000000.jsonl": 3, "step_000002.jsonl": 3}
    assert [line.get("eval/rows") for line in lines(run / "metrics.jsonl")] == [None, 3]
    assert len(list(run.glob("validation/earlier_1/*.jsonl"))) == 3

    # The scores are the starting model's, although the run had resumed.
    Forked("train", *flags(tmp_path / "fresh", *more, "--train-iters=1")).ends()
    assert lines(run / "validation/step_000000.jsonl") == lines(
        tmp_path / "fresh/validation/step_000000.jsonl"
    )
    said = Forked("train", *flags(run, *more, "--lr=0.5")).ends()
    assert "Nothing to do" in said and "--lr was 0.003, and is now 0.5" in said
