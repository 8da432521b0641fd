"""A user's mistake gets one message and status 2, before any weights load."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from megatron_opdv.config.parser import parse_settings
from megatron_opdv.errors import UserError
from tests.processes import Forked, lines, run, torchrun


def refused(*arguments):
    """Assert that `opdv train` ends with status 2 and one error, and return its output."""
    message = Forked("train", *arguments).ends(2)
    assert message.count("error: ") == 1
    return message


@pytest.mark.fast
@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ("--num-layers=3", "Megatron's --num-layers would have no effect"),
        ("--fp16", "--fp16 would have no effect"),
        ("--jsd-alfa=1", "Did you mean --jsd-alpha"),
        ("--jsd-alpha=1.5", "--jsd-alpha must be 0 or more and at most 1"),
        ("--lr=nan", "--lr must be"),
        ("--lr=inf", "--lr must be"),
        ("--lr=fast", "--lr: invalid float"),
        ("--train-iters=0", "--train-iters must be above 0"),
        ("--method=ppo", "Choose from"),
        ("--method=sft --negative-view=blur", "--negative-view has no effect with --method sft"),
        ("--method=sft --rollouts-per-prompt=2", "--rollouts-per-prompt has no effect"),
        ("--method=va-opd --jsd-alpha=0.5", "--jsd-alpha has no effect"),
        ("--sequence-parallel", "--sequence-parallel has no effect"),
        ("--overlap-rollouts", "without --rollout-url"),
        ("--eval-interval=2", "without --valid-data-path"),
        ("--recompute-method=block", "without --recompute-granularity full"),
        ("--split=95", "as in 95,5"),
        ("--split=0,5", "nothing to train on"),
        ("--split=9,1 --valid-data-path=v", "--split has no effect with --valid-data-path"),
        ("--epochs=1 --train-iters=2", "both set the run's length"),
        ("--keep-best-checkpoint", "without --eval-interval"),
        ("--plugin=absent.py", "absent.py is not a file"),
    ],
)
def test_wrong_flags(wrong, message):
    with pytest.raises(UserError, match=message):
        parse_settings(["--hf-model=m", "--data-path=d", "--save=s", *wrong.split()])


@pytest.mark.fast
def test_defaults_are_the_papers_recipe():
    required = ["--hf-model=m", "--data-path=d", "--save=s"]
    settings = parse_settings(required).as_json()
    recipe = {
        "lr": 2e-6,
        "lr_warmup_iters": 10,
        "weight_decay": 0.01,
        "clip_grad": 1.0,
        "global_batch_size": 48,
    }
    recipe |= {"rollouts_per_prompt": 8, "train_iters": 130, "teacher_ema_rate": 0.05, "bf16": False}
    assert {name: settings[name] for name in recipe} == recipe
    assert parse_settings([*required, "--method=grpo"]).lr == 1e-6


def test_wrong_models(flags, tiny_model, tmp_path):
    assert "is not a folder" in refused(*flags(tmp_path / "run", "--hf-model", tmp_path / "absent"))
    model = shutil.copytree(tiny_model("qwen3_vl"), tmp_path / "model")
    command, config = (
        flags(tmp_path / "run", "--hf-model", model),
        json.loads((model / "config.json").read_text()),
    )
    tensors = load_file(model / "model.safetensors")
    save_file(
        {name: each for name, each in tensors.items() if name != "lm_head.weight"},
        model / "model.safetensors",
    )
    assert "lm_head.weight is missing" in refused(*command)
    (model / "model.safetensors").write_bytes(b"cut")
    assert "model.safetensors" in refused(*command)
    (model / "config.json").write_text(json.dumps(config | {"model_type": "llava"}))
    assert "'llava', which is not supported" in refused(*command)


def test_a_models_own_code_is_never_run(flags, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model("qwen3_vl"), tmp_path / "model")
    (model / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\nclass Own: pass")
    classes = ("AutoConfig", "AutoProcessor", "AutoImageProcessor", "AutoModelForImageTextToText")
    for name in ("config.json", "processor_config.json"):
        content = json.loads((model / name).read_text())
        (model / name).write_text(json.dumps(content | {"auto_map": dict.fromkeys(classes, "own.Own")}))
    Forked("train", *flags(tmp_path / "run", "--hf-model", model, "--train-iters=1")).ends()
    assert not (tmp_path / "ran").exists()


def test_wrong_data(flags, rows, tmp_path):
    folder, records = tmp_path / "run", lines(rows)
    assert "line 5: its prompt has" in refused(*flags(folder, "--max-prompt-length=55", "--max-pixels=4096"))
    records[2]["images"] = ["gone.png"]
    (tmp_path / "bad.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    message = refused(*flags(folder, "--data-path", tmp_path / "bad.jsonl"))
    assert "bad.jsonl, line 3" in message and "gone.png" in message
    assert not folder.exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ({"step": 1, "row": 5, "response_ids": [1]}, "line 1: `row` must be"),
        ({"step": 1, "row": 0, "response_ids": [330]}, "line 1: `response_ids`"),
        ({"step": 2, "row": 0, "response_ids": [1]}, "nothing for step 1"),
        ({"format_version": 2}, "format version 2"),
    ],
)
def test_wrong_rollouts(flags, tmp_path, line, message):
    (tmp_path / "r.jsonl").write_text(json.dumps(line))
    assert message in refused(*flags(tmp_path / "run", "--replay-rollouts", tmp_path / "r.jsonl"))


def test_a_dry_run_plans_without_weights_and_refuses_with_the_nearest_layouts(flags, tiny_model, tmp_path):
    model = shutil.copytree(
        tiny_model("qwen3_vl"), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors")
    )
    command = flags(tmp_path / "run", "--hf-model", model, "--dry-run")
    plan = Forked("train", *command, "--pipeline-model-parallel-size=2", "--world-size=4").ends()
    assert "tensor 1 x pipeline 2 x data 2" in plan and "2-3" in plan and not (tmp_path / "run").exists()
    message = refused(*command, "--tensor-model-parallel-size=4")
    assert (
        "2 key-value heads" in message
        and "--tensor-model-parallel-size 2 --pipeline-model-parallel-size 1" in message
    )
    assert "DeepStack" in refused(
        *command, "--pipeline-model-parallel-size=2", "--decoder-first-pipeline-num-layers=1"
    )


def test_under_torchrun_a_mistake_is_shown_once(flags, tmp_path):
    done = run(
        torchrun(2, "-m", "megatron_opdv", *flags(tmp_path, "--pipeline-model-parallel-size=3")), status=1
    )
    assert done.stderr.count("needs a multiple of 3 processes") == 1
