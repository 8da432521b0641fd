"""A run whose answers are JSON objects: each field in its validations, its metrics and its report."""

import json
import re

from tests.processes import Forked, lines

# A random model writes no JSON. With this it gives one field rightly from the start, and both after step 1.
LEARNER = """
from megatron_opdv.data.prompts import PromptBuilder
from megatron_opdv.training.student import Student
said = ['{"total": 7, "<b>date": "June"}']
PromptBuilder.decode = lambda self, ids: said[-1]
train_step = Student.train_step
def learn(*arguments):
    said.append('{"total": 7, "<b>date": "May"}')
    return train_step(*arguments)
Student.train_step = learn
"""


def with_objects(source, path):
    """Copy the five rows. The first has another total, and the last an answer that is no object."""
    answers = [{"total": total, "<b>date": "May"} for total in (6, 7, 7, 7)] + ["7"]
    records = [row | {"answer": answer} for row, answer in zip(lines(source), answers, strict=True)]
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def test_each_field_before_and_after(flags, rows, held_out_rows, tmp_path):
    (tmp_path / "learner.py").write_text(LEARNER)
    run = tmp_path / "run"
    more = [
        f"--data-path={with_objects(rows, tmp_path / 'train.jsonl')}",
        f"--valid-data-path={with_objects(held_out_rows, tmp_path / 'valid.jsonl')}",
        f"--plugin={tmp_path / 'learner.py'}",
    ]
    sizes = "--train-iters=2", "--global-batch-size=5", "--rollouts-per-prompt=2"
    said = Forked("train", *flags(run, *more, *sizes)).ends()
    assert "by field: 'total' 75%, '<b>date' 0%" in said

    before = lines(run / "validation/step_000000.jsonl")
    assert before[1]["fields"] == {"total": True, "<b>date": False} and "fields" not in before[4]
    first, last = lines(run / "metrics.jsonl")
    assert (first["field_accuracy/total"], first["field_accuracy/<b>date"]) == (0.75, 0)
    assert (last["eval/field_accuracy/total"], last["eval/field_accuracy/<b>date"]) == (0.75, 1)

    table = re.search(r'<table class="scores fields">.*?</table>', (run / "report.html").read_text(), re.S)[0]
    words = re.sub("<[^>]*>", " ", table).split()
    assert " ".join(words[4:]) == (
        "total 75% step 0 75% step 2 +0.0% &lt;b&gt;date 0% step 0 100% step 2 +100.0%"
    )
