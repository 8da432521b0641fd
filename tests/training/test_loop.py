"""`train` can be called again in one process, from any thread, and leaves the process as it found it."""

import json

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
