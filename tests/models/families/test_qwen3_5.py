"""What the smallest Qwen3.5 models, and Qwen3.6 and later, have that the other tests' model has not."""

import pytest

from megatron_opdv.errors import UserError
from megatron_opdv.models.families.qwen3_5 import Qwen35
from megatron_opdv.models.families.registry import family_of
from megatron_opdv.verify import parity
from megatron_opdv.verify.plain import PlainTrainer
from megatron_opdv.verify.random_models import write_random_model
from tests.models.families.backbones import true_config
from tests.processes import lines, train_each
from tests.training.layouts import SP, TOLERANCE, TP

# As in the 0.8B and 2B models, which have a value head for each key head, and the 27B, which has three.
VARIANTS = {
    "one": {"linear_num_value_heads": 2},
    "three": {"linear_num_value_heads": 6, "output_gate_type": "swish"},
}


@pytest.mark.slow
def test_other_numbers_of_value_heads_train_and_sample_as_in_transformers(flags, tmp_path, monkeypatch):
    usual_fields = Qwen35.small_text_config
    cases = {}
    commands = []
    for name, fields in VARIANTS.items():
        monkeypatch.setattr(Qwen35, "small_text_config", lambda size, more=fields: usual_fields(size) | more)
        model = write_random_model(tmp_path / name / "model", "qwen3_5", tied=True)
        cases[name] = parity.awkward_case(tmp_path / name, model)
        commands.append([*cases[name].flags(tmp_path / name / "run"), *parity.FLAGS, *f"{TP} {SP}".split()])
        commands.append(flags(tmp_path / name / "sampled", f"--hf-model={model}", "--train-iters=1"))
    assert train_each(2, commands, tmp_path) == [None] * len(commands)

    for name, case in cases.items():
        expected = parity.plain_outcome(case, PlainTrainer(case.model, case.data, **parity.PLAIN_OPTIONS))
        errors = parity.relative_errors(parity.run_outcome(tmp_path / name / "run"), expected)
        assert {key: error for key, error in errors.items() if not error < TOLERANCE} == {}
        (step,) = lines(tmp_path / name / "sampled/metrics.jsonl")
        assert step["rollout_logprob_gap"] < TOLERANCE


@pytest.mark.parametrize(("setting", "value"), [("output_gate_type", "sigmoid"), ("attn_output_gate", False)])
def test_a_gate_that_vllm_would_compute_otherwise_is_refused(setting, value):
    config = true_config("Qwen3.6-27B")
    family_of(config)
    setattr(config.text_config, setting, value)
    with pytest.raises(UserError, match=f"its config has {setting}"):
        family_of(config)
