"""The embedded sampler on the fake GPU, where a graph replays what it captured and nothing else."""

import pytest

from tests.conftest import FAMILIES
from tests.gpu.launcher import on_fake_gpu, without_gpu

pytestmark = without_gpu

# The state of FlashAttention 4 and of cuDNN, and the kernel that must then be chosen.
CHOICES = {
    ("right", "right"): "FlashAttention 4",
    ("absent", "right"): "cuDNN",
    ("wrong", "right"): "cuDNN",
    ("wrong", "wrong"): "FlashAttention 2",
}
GRAPH_FAULTS = {"host number": "did not give what the plain pass gives", "read-back": "a capture failed"}


@pytest.fixture(scope="module")
def results(tmp_path_factory, tiny_model, rows):
    """The result of each scenario, all from one process on the fake GPU."""
    root = tmp_path_factory.mktemp("sampler")
    model = str(tiny_model("qwen3_vl"))
    data_and_run = [str(rows), str(root / "run")]
    commands = {family: ["decoding", str(tiny_model(family))] for family in FAMILIES}
    commands |= {fault: ["faulty_graph", model, fault] for fault in GRAPH_FAULTS}
    commands |= {str(kernels): ["attention_choice", *kernels] for kernels in CHOICES}
    commands["lengths"] = ["decoding_kernel_that_ignores_lengths", model]
    commands["old card"] = ["old_card", model, *data_and_run]
    commands["adapters"] = ["refusal", model, *data_and_run, "--colocate-rollouts", "--lora-rank=2"]
    commands["Qwen3.5"] = ["refusal", str(tiny_model("qwen3_5")), *data_and_run, "--colocate-rollouts"]
    commands["doctor"] = ["doctors_kernels"]
    return on_fake_gpu(root, commands)


def test_each_pass_runs_the_same_launches_on_the_same_buffers_without_the_host(results, family):
    first, *later = results[family]["passes"]
    assert len(first["launches"]) > 50 and first["traffic"] == {}
    assert later == [first, first]


def test_one_graph_draws_what_plain_passes_draw_and_leaves_no_memory(results, family):
    result = results[family]
    lengths = {len(token_ids) for token_ids, _ in result["plain"]}
    assert len(lengths) > 2 and max(lengths) == 20
    assert result["graphed"] == result["plain"]
    # The first token comes from the prompt's pass, and the second from the pass before the capture.
    assert (result["captures"], result["replays"], result["bytes_left"]) == (1, 18, 0)


def test_responses_that_outgrow_their_cache_go_on_in_a_new_graph(results, family):
    for (token_ids, logprobs), (plain_ids, plain_logprobs) in zip(
        results[family]["grown"], results[family]["plain"], strict=True
    ):
        assert token_ids == plain_ids and logprobs == pytest.approx(plain_logprobs, abs=0.05)


def test_one_token_of_gated_deltanet_is_one_kernel_a_layer(results):
    launches = results["qwen3_5"]["passes"][0]["launches"]
    assert sum(launch.startswith("fla step") for launch in launches) == 3


@pytest.mark.parametrize("fault", GRAPH_FAULTS)
def test_a_graph_that_fails_its_check_is_given_up(results, fault):
    (warning,) = results[fault]["warnings"]
    assert GRAPH_FAULTS[fault] in warning and results[fault]["drawn"] == results[fault]["plain"]


@pytest.mark.parametrize("kernels", CHOICES)
def test_attention_takes_the_first_kernel_that_proves_right(results, kernels):
    result = results[str(kernels)]
    assert result["choice"] == f"{CHOICES[kernels]} at head size 16"
    assert sum("is wrong by" in warning for warning in result["warnings"]) == kernels.count("wrong")


def test_a_wrong_kernel_for_decoding_gives_way_to_the_plain_form(results):
    result = results["lengths"]
    (warning,) = result["warnings"]
    assert "for decoding is wrong" in warning
    for (token_ids, logprobs), (right_ids, right_logprobs) in zip(
        result["drawn"], result["right"], strict=True
    ):
        assert token_ids == right_ids and logprobs == pytest.approx(right_logprobs, abs=0.05)


def test_a_card_before_ampere_evaluates_in_float32_and_refuses_bf16(results):
    assert results["old card"]["dtype"] == "torch.float32"
    assert "--bf16 needs an Ampere GPU" in results["old card"]["refusal"]


@pytest.mark.parametrize("what", ["adapters", "Qwen3.5"])
def test_float32_is_refused_where_vllm_has_no_kernel_for_it(results, what):
    assert f"vLLM cannot run {what} in float32" in results[what]


def test_the_doctor_tries_every_kernel(results):
    verdicts = [verdict for _, verdict, _ in results["doctor"]]
    assert verdicts == ["ok", "ok", "note", "ok", "ok", "ok"], results["doctor"]  # flash-attn-4 is not there
