"""Training with no boxes: the sampler and the student see the same degraded pixels."""

import json

import pytest
from PIL import Image

from megatron_opdv.cli import main
from megatron_opdv.data.readers import open_rows
from megatron_opdv.data.views import Sample, original_view
from tests.processes import Forked, lines
from tests.rollout.conftest import fake_server  # noqa: F401
from tests.rollout.fake_server import CHAT, view_of

# Fails the run if the feature cache would keep anything but a row's own image.
SPY = """
from megatron_opdv.training.vision import FeatureCache
get = FeatureCache.get
def spy(self, owner, prompt, encode):
    image = prompt.view.images[0]
    clean = image.height == 40 and (0, 0, 0) not in {colour for _, colour in image.getcolors(9999)}
    assert prompt.recurs == clean
    return get(self, owner, prompt, encode)
FeatureCache.get = spy
"""


@pytest.fixture
def boxless(rows, tmp_path):
    """The file of `rows`, without their boxes."""
    path = tmp_path / "boxless.jsonl"
    path.write_text("".join(json.dumps(row | {"bbox": None}) + "\n" for row in lines(rows)))
    return path


def test_a_run_its_resume_and_its_replay_agree(flags, boxless, tmp_path):
    (tmp_path / "spy.py").write_text(SPY)

    def train(name, *more):
        command = flags(tmp_path / name, "--data-path", boxless, "--student-view=degrade", "--train-iters=3")
        Forked("train", *command, "--plugin", tmp_path / "spy.py", *more).ends()
        return lines(tmp_path / name / "metrics.jsonl")

    whole = train("whole")
    assert all(each["rollout_logprob_gap"] < 1e-4 and each["loss"] > 0 for each in whole)
    train("cut", "--exit-interval=2")
    for other in train("cut"), train("replayed", "--replay-rollouts", tmp_path / "whole"):
        assert [each["loss"] for each in other] == pytest.approx([each["loss"] for each in whole], rel=1e-5)


def test_a_server_gets_degraded_training_rows_and_clean_held_out_ones(
    flags,
    boxless,
    held_out_rows,
    fake_server,  # noqa: F811
    tmp_path,
):
    server, views = fake_server(), ["--student-view=degrade", "--method=vision-opd"]
    more = f"--hf-model={server.model.folder} --rollout-url={server.url} --max-logprob-gap=99 --train-iters=1"
    paths = "--data-path", boxless, "--valid-data-path", held_out_rows, "--global-batch-size=5"
    Forked("train", *flags(tmp_path / "run", *more.split(), *paths, *views)).ends()
    dump = [boxless, *views, "--hf-model", server.model.folder, "--dump-views", tmp_path / "views"]
    assert main(["data", "check", *map(str, dump)]) == 0
    sent = {True: set(), False: set()}
    for body in server.bodies(CHAT):
        sent[body["n"] > 1].add(view_of(body).images[0].tobytes())
    student, positive = (
        {Image.open(path).tobytes() for path in tmp_path.glob(f"views/*/{name}.png")}
        for name in ("student", "positive")
    )
    samples = map(Sample, open_rows(held_out_rows))
    clean = {original_view(sample).images[0].tobytes() for sample in samples}
    assert sent[True] == student != positive
    assert sent[False] - positive == clean  # the check of the server sends a training row
