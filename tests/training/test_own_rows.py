"""Whole runs on rows as people have them: shards with a split, chats, and the best checkpoint."""

import json
import shutil

from megatron_opdv.checkpoint import folders
from megatron_opdv.run.reader import accuracy
from tests.processes import Forked, lines, train_each
from tests.rollout.conftest import fake_server  # noqa: F401
from tests.rollout.fake_server import CHAT, view_of

SYSTEM = {"role": "system", "content": "Be brief."}
# Scores the held-out rows by the step: best after the second, and as good again after the fourth.
SCORES = """
from megatron_opdv.training.checks import AccuracyChecks
validate = AccuracyChecks._validate
def scored(self, step):
    right = {1: 1, 2: 3, 3: 2, 4: 3}.get(step, 0)
    records = [{"row": row, "correct": row < right} for row in range(5)]
    self._answerer.held_out_rows = lambda references: (records, {})
    return validate(self, step)
AccuracyChecks._validate = scored
"""


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def test_a_weighted_split_run_repeats_from_its_own_settings_on_two_ranks(flags, rows, tmp_path):
    records, run = lines(rows), tmp_path / "run"
    paths = ["3", write(tmp_path / "a.jsonl", records * 2), "1", write(tmp_path / "b.jsonl", records)]
    command = [flag for flag in flags(run, "--data-path", *paths) if "train-iters" not in flag]
    said = Forked("train", *command, "--split=80,20", "--epochs=1", "--global-batch-size=4").ends()
    held_out = [each["row"] for each in lines(run / "validation/step_000003.jsonl")]
    assert "is 3 steps" in said and len(held_out) == 3 and len({row % 5 for row in held_out}) == 1

    def drawn(folder):
        return [[each["row"] for each in lines(path)[::8]] for path in sorted(folder.glob("rollouts/*"))]

    assert all(sum(row < 10 for row in step) == 3 and not {*step} & {*held_out} for step in drawn(run))
    assert train_each(2, [["--config", run / "settings.yaml", "--save", tmp_path / "again"]], tmp_path) == [
        None
    ]
    assert drawn(tmp_path / "again") == drawn(run)
    scoring = "--data-path", *paths, "--split=80,20", "--max-response-length=5", "--output", tmp_path / "eval"
    Forked("eval", "--hf-model", run, *scoring).ends()
    (answers,) = tmp_path.glob("eval/*/*.jsonl")
    assert [(each["row"], each["response"]) for each in lines(answers)] == [
        (each["row"], each["text"]) for each in lines(run / "validation/step_000003.jsonl")
    ]
    assert "--split was 80,20" in Forked("train", *command, "--split=60,40", "--global-batch-size=4").ends(2)


def test_a_server_gets_the_turns_that_the_student_trains_on(flags, rows, fake_server, tmp_path):  # noqa: F811
    chat = [{"role": "user", "content": "<image>A?"}, {"role": "assistant", "content": "B"}]
    chat.append({"role": "user", "content": "C?"})
    path = write(tmp_path / "chats.jsonl", (each | {"problem": chat} for each in lines(rows)))
    server, more = fake_server(), ("--max-logprob-gap=99", "--train-iters=1", "--system-prompt=Look.")
    places = "--hf-model", server.model.folder, "--rollout-url", server.url, "--data-path", path
    Forked("train", *flags(tmp_path / "run", *places, *more)).ends()
    wanted = ("system", "Look."), *((each["role"], each["content"]) for each in chat)
    assert {view_of(body).turns for body in server.bodies(CHAT)} == {wanted}


def test_a_run_that_pasted_its_system_messages_resumes_with_them_pasted(flags, rows, tmp_path):
    """Its first step is made on the same prompts as plain text, and stored as the first release stored it."""
    chats = (
        each | {"problem": [SYSTEM, {"role": "user", "content": "<image>What?"}]} for each in lines(rows)
    )
    pasted = (each | {"problem": "Be brief.\n\n<image>What?"} for each in lines(rows))
    paths = {
        "chat": write(tmp_path / "chat.jsonl", chats),
        "pasted": write(tmp_path / "pasted.jsonl", pasted),
    }

    def train(name, data, *more):
        Forked("train", *flags(tmp_path / name, "--data-path", paths[data], "--train-iters=3", *more)).ends()
        return [each["tokens/student"] for each in lines(tmp_path / name / "metrics.jsonl")]

    real = train("chat", "chat", "--exit-interval=1")
    assert train("pasted", "pasted", "--exit-interval=1") != real
    manifest = shutil.copytree(tmp_path / "pasted", tmp_path / "old") / "iter_0000001/opdv.json"
    stored = json.loads(manifest.read_text())
    del stored["identity"]["real_chats"]
    stored["identity"]["data_path"] = folders.latest(tmp_path / "chat").identity["data_path"]
    manifest.write_text(json.dumps(stored))
    train("old", "chat", "--exit-interval=2")
    assert train("old", "chat") == train("pasted", "pasted")
    losses = (
        [each["loss"] for each in lines(tmp_path / name / "metrics.jsonl")] for name in ("old", "pasted")
    )
    assert next(losses) == next(losses)


def test_the_best_checkpoint_outlives_later_ones_and_a_resume(flags, held_out_rows, tmp_path):
    (tmp_path / "scores.py").write_text(SCORES)
    run, best = tmp_path / "run", ("--keep-best-checkpoint", "--keep-checkpoints=1", "--eval-interval=1")
    command = flags(run, *best, "--valid-data-path", held_out_rows, "--plugin", tmp_path / "scores.py")
    for _ in range(2):
        said = Forked("train", *command, "--exit-interval=3").ends()
    assert folders.saved_steps(run) == [0, 2, 6] and folders.latest(run / "best").step == 2
    assert accuracy(lines(run / "validation/step_000002.jsonl")) == 0.6 and "iter_0000002" in said
    Forked("export", "--load", run / "best", "--output", tmp_path / "hf").ends()
