"""Overlapped collectives change nothing, and the step's own do not grow with the model."""

import json

import pytest

from megatron_opdv.verify.random_models import Size, write_random_model
from tests.processes import Forked, train_each
from tests.run.test_resume import assert_same_run

SHARDED = "--use-distributed-optimizer", "--vision-encoder=trained", "--micro-batch-size=1"
OVERLAP = "--overlap-grad-reduce", "--overlap-param-gather", "--ddp-bucket-size=9000"
COUNTER = """
import json, sys
from collections import Counter
from contextlib import ExitStack
import torch.distributed as dist
from megatron_opdv.config.parser import parse_settings
from megatron_opdv.training.loop import Trainer
from megatron_opdv.training.planning.plan import plan_run

calls = Counter()
def count(name, real):
    setattr(dist, name, lambda *args, **options: (calls.update([name]), real(*args, **options))[1])
for name in "all_reduce all_gather_into_tensor all_gather_object gather_object broadcast_object_list".split():
    count(name, getattr(dist, name))
for command in json.loads(sys.argv[1]):
    with ExitStack() as stack:
        trainer = Trainer(*plan_run(parse_settings(command), stack), stack)
        for step in (1, 2):
            calls.clear()
            trainer.step(step)
            trainer.outcome.after(step)
    if dist.get_rank() == 0:
        print("calls", json.dumps(calls), flush=True)
"""


@pytest.mark.parametrize("precision", [(), ("--bf16",)], ids=["float32", "bf16"])
def test_sampler_teacher_and_checkpoints_see_gathered_weights(flags, tmp_path, precision):
    common = *SHARDED, *precision, "--global-batch-size=3", "--train-iters=4", "--clip-grad=1e9"
    commands = [
        flags(tmp_path / "plain", *common),
        flags(tmp_path / "late", *common, *OVERLAP, "late_gathers"),
    ]
    commands += [flags(tmp_path / "resumed", *common, *OVERLAP, "--exit-interval=2")] * 2
    assert train_each(2, commands, tmp_path) == [None] * 4
    assert_same_run(tmp_path / "late", tmp_path / "resumed")
    # Other buckets give each rank another share of the norm's sum, which then rounds otherwise.
    assert_same_run(tmp_path / "late", tmp_path / "plain", but="grad_norm")


def test_a_step_pickles_once_and_its_collectives_do_not_grow_with_the_layers(flags, tmp_path):
    deep = write_random_model(tmp_path / "deep", "qwen3_vl", tied=True, size=Size(layers=8, vision_layers=6))
    commands = [flags(tmp_path / "a", *SHARDED), flags(tmp_path / "b", *SHARDED, f"--hf-model={deep}")]
    (tmp_path / "count.py").write_text(COUNTER)
    output = Forked(json.dumps(commands), ranks=2, script=tmp_path / "count.py").ends()
    few, many = (json.loads(line[6:]) for line in output.splitlines() if line.startswith("calls "))
    print(few)
    assert few == many and few["all_reduce"] < 20
    assert {name: count for name, count in few.items() if "object" in name} == {"gather_object": 1}
