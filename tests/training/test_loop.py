"""`train` as a whole: calling it again in one process, and what it keeps when a step fails."""

import json

from megatron_opdv.checkpoint import folders
from tests.processes import Forked, lines

CALLER = """
import gc, json, signal, sys, weakref
from concurrent.futures import ThreadPoolExecutor
from megatron_opdv.distributed.world import leave_processes
from megatron_opdv.training import loop
from megatron_opdv.config.parser import parse_settings

SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
def own_handler(number, frame):
    sys.exit(1)
def has_own_handlers():
    return [signal.getsignal(number) is own_handler for number in SIGNALS]
for number in SIGNALS:
    signal.signal(number, own_handler)

seen = {}
real_step = loop.Trainer.step
def watched_step(trainer, step):
    seen["handlers"] = has_own_handlers()
    seen["model"] = weakref.ref(trainer.student.model)
    real_step(trainer, step)
    if trainer.settings.save.name == "fails":
        raise ZeroDivisionError
loop.Trainer.step = watched_step

for in_thread, command in json.loads(sys.argv[1]):
    settings = parse_settings(command)
    try:
        if in_thread:
            with ThreadPoolExecutor() as pool:
                pool.submit(loop.train, settings).result()
        else:
            loop.train(settings)
    except ZeroDivisionError:
        pass
    gc.collect()
    assert seen["handlers"] == [in_thread] * 3, "only the main thread's run catches signals"
    assert has_own_handlers() == [True] * 3, "the handlers were not put back"
    assert seen["model"]() is None, "the model is still in memory"
leave_processes()
"""
# From step 3 on, the sampler's log-probabilities are 1 too low.
DRIFT = """
from dataclasses import replace
from megatron_opdv.training.batches.generation import Generation
real_generate = Generation.generate
def drifting(self, step):
    batch = real_generate(self, step)
    if step >= 3:
        for group in batch.groups:
            for index, response in enumerate(group.responses):
                lower = tuple(logprob - 1 for logprob in response.logprobs)
                group.responses[index] = replace(response, logprobs=lower)
    return batch
Generation.generate = drifting
"""


def test_runs_of_other_models_and_layouts_follow_each_other_in_any_thread(flags, tiny_model, tmp_path):
    short = "--train-iters=2", "--rollouts-per-prompt=2"
    tensor = "--tensor-model-parallel-size=2"
    other = f"--hf-model={tiny_model('smolvlm')}", "--pipeline-model-parallel-size=2"
    calls = [
        (False, flags(tmp_path / "first", *short, tensor)),
        (True, flags(tmp_path / "other", *short, *other)),
        (False, flags(tmp_path / "fails", *short)),
        (True, flags(tmp_path / "again", *short, tensor)),
    ]
    (tmp_path / "caller.py").write_text(CALLER)
    Forked(json.dumps(calls), ranks=2, script=tmp_path / "caller.py").ends()

    def losses(name):
        return [step["loss"] for step in lines(tmp_path / name / "metrics.jsonl")]

    assert {path.parent.name for path in tmp_path.glob("*/finished")} == {"first", "other", "again"}
    assert losses("again") == losses("first") != losses("other")


def test_a_drifted_step_is_recorded_but_not_applied_and_the_one_before_is_saved(flags, tmp_path):
    (tmp_path / "drift.py").write_text(DRIFT)
    run = tmp_path / "run"
    command = flags(run, "--plugin", tmp_path / "drift.py", "--rollouts-per-prompt=2", "--save-interval=9")
    output = Forked("train", *command).ends(1)
    assert "drifted from the student: at step 3, rollout_logprob_gap is 1," in output
    assert (run / "rollouts/step_000003.jsonl").exists()
    assert [step["step"] for step in lines(run / "metrics.jsonl")] == [1, 2]
    checkpoint = folders.latest(run)
    assert (checkpoint.step, checkpoint.updates) == (2, 2)
