"""What `opdv tune` decides from a sample's replies, and from the sizes of a model and its rows."""

import json
import shutil

import pytest

import megatron_opdv
from megatron_opdv.data.types import Row
from megatron_opdv.storage import RUN_FOLDER
from megatron_opdv.tuning.choices import choices_of_begun_run
from megatron_opdv.tuning.lengths import limit_for_replies
from megatron_opdv.tuning.recipe import steps_for
from megatron_opdv.tuning.trial import Reply
from megatron_opdv.tuning.verdict import Tried, is_clearly_better, why_nothing_to_teach
from tests.models.families.backbones import true_config
from tests.processes import Forked


def sample(count, answer="yes"):
    return [Row(index, "", "What?", answer=answer) for index in range(count)]


def replies(count, right, wrong_text="no", confidence=0.5):
    """Replies that say "yes" on the rows in `right`."""
    texts = ["yes" if index in right else wrong_text for index in range(count)]
    return {index: Reply(text, 2, False, confidence, 64) for index, text in enumerate(texts)}


def test_the_usual_teacher_gives_way_only_to_clear_evidence():
    student = replies(24, range(11))

    def teacher(right, answer="yes", **more):
        return Tried("view", sample(24, answer), replies(24, right, **more), student)

    usual = teacher(range(12))
    assert not is_clearly_better(teacher(range(15)), usual)
    assert is_clearly_better(teacher(range(20)), usual)
    assert not is_clearly_better(teacher(range(12), confidence=0.9), usual)  # answers outweigh confidence

    usual = teacher(range(12), answer=None)
    assert not is_clearly_better(teacher((), answer=None, wrong_text="other"), usual)  # it only differs more
    assert not is_clearly_better(teacher(range(12), answer=None, confidence=0.55), usual)
    assert is_clearly_better(teacher(range(12), answer=None, confidence=0.7), usual)


@pytest.mark.parametrize(
    ("count", "student_right", "teacher_right", "is_every_row", "reason"),
    [
        (24, range(11), range(4, 16), False, None),  # hardly better
        (24, range(11), range(9), False, None),  # worse, within noise
        (24, range(11), range(11), False, None),  # the same, on too few rows
        (24, range(11), range(11), True, "on 24 of 24"),
        (5, range(2), range(2), True, None),
        (96, range(40), range(42), False, "on 94 of 96"),
        (96, range(95), range(88), False, "right already on 95 of 96"),
        (24, range(14), range(2), False, "fixes 0 of the student's answers, and breaks 12"),
    ],
)
def test_only_clear_evidence_stops_a_tuning(count, student_right, teacher_right, is_every_row, reason):
    teacher = Tried("view", sample(count), replies(count, teacher_right), replies(count, student_right))
    found = why_nothing_to_teach(teacher, is_every_row)
    assert found is None if reason is None else reason in found


@pytest.mark.parametrize(
    ("lengths", "limit"), [([5] * 6 + [40] * 4, 12), ([5] * 2 + [40] * 8, 64), ([9999] * 10, 12)]
)
def test_responses_get_room_if_most_need_it_and_do_end(lengths, limit):
    def ask(rows, most):
        return {
            row.index: Reply("", min(lengths[row.index], most), lengths[row.index] > most, 1, 1)
            for row in rows
        }

    assert limit_for_replies(sample(10), 12, ask) == limit


def test_many_rows_get_about_one_pass():
    assert [steps_for(rows, 40, 8, on_gpu=True) for rows in (20, 640, 4000, 10**6)] == [40, 40, 500, 1000]
    assert steps_for(4000, 40, 8, on_gpu=False) == 160


@pytest.fixture
def planned(tmp_path, monkeypatch):
    """planned(source, **flags) gives the settings that a tuning would train with."""

    def plan(source, dry_run=True, **flags):
        settings = []
        monkeypatch.setattr("megatron_opdv.api.tuning.run_training", settings.append)
        megatron_opdv.tune(source, tmp_path / "run", dry_run=dry_run, **flags)
        return settings[0]

    return plan


def test_long_answers_get_room(planned, write_source, tiny_model):
    answer = {"total": "12.50", "date": "2018-03-12", "shop": "Kedai Papan Yew Chuan"}
    assert planned(write_source(answer=answer), hf_model=tiny_model("qwen3_vl")).max_response_length > 40


@pytest.mark.parametrize(
    ("fields", "flags", "wanted"),
    [
        ({}, {}, ("trained", 0.3)),
        ({}, {"positive_view": "framed"}, ("trained", 0.3)),
        ({}, {"vision_encoder": "trained", "encoder_lr_scale": 0.1}, ("trained", 0.1)),
        ({}, {"vision_encoder": "shared"}, ("shared", 1)),
        ({}, {"lora_rank": 4}, ("shared", 1)),
        ({}, {"method": "opd-v"}, ("shared", 1)),
        ({"bbox": None}, {"max_pixels": 4096}, ("shared", 1)),
    ],
)
def test_the_encoder_trains_on_rows_with_boxes(planned, write_source, tiny_model, fields, flags, wanted):
    settings = planned(write_source(**fields), hf_model=tiny_model("qwen3_vl"), **flags)
    assert (settings.vision_encoder, settings.encoder_lr_scale) == wanted


@pytest.mark.parametrize("encoder", ["shared", "trained"])
def test_a_loaded_run_decides_whether_the_encoder_trains(
    planned, flags, write_source, tiny_model, tmp_path, encoder
):
    Forked("train", *flags(tmp_path / "old", "--train-iters=1", f"--vision-encoder={encoder}")).ends()
    model = tiny_model("qwen3_vl", True)
    settings = planned(write_source(), hf_model=model, load=tmp_path / "old", finetune=True)
    assert settings.vision_encoder == encoder


def test_little_host_memory_keeps_the_encoder_frozen(planned, write_source, tiny_model, monkeypatch, capsys):
    monkeypatch.setattr("megatron_opdv.tuning.machine.host_memory", lambda: 2**20)
    assert planned(write_source(), hf_model=tiny_model("qwen3_vl")).vision_encoder == "shared"
    assert "encoder stays frozen" in "".join(capsys.readouterr())


def test_a_small_card_freezes_the_encoder_before_it_takes_adapters(
    planned, write_source, tiny_model, tmp_path
):
    model = shutil.copytree(tiny_model("qwen3_vl"), tmp_path / "wide")
    config = json.loads((model / "config.json").read_text())
    vision = config["vision_config"]
    vision["depth"] = 100
    vision["intermediate_size"] = 8 * 10**8 // (2 * vision["hidden_size"] * vision["depth"])
    (model / "config.json").write_text(json.dumps(config))
    source = write_source()
    assert planned(source, hf_model=model, gpu_memory_gb=10**4).vision_encoder == "trained"
    small = planned(source, hf_model=model, max_pixels=1024, gpu_memory_gb=12)
    assert (small.vision_encoder, small.lora_rank) == ("shared", None)


def test_a_large_model_gets_adapters_and_a_small_card_what_it_needs(
    planned, write_source, tiny_model, tmp_path
):
    model = shutil.copytree(tiny_model("qwen3_vl"), tmp_path / "large")
    config = json.loads((model / "config.json").read_text())
    config["text_config"] |= {"intermediate_size": 2**22}
    (model / "config.json").write_text(json.dumps(config))
    source = write_source()
    roomy = planned(source, hf_model=model, gpu_memory_gb=10**5)
    assert (roomy.lora_rank, roomy.lr, roomy.layout.recompute_as_needed) == (16, 1e-4, False)
    assert planned(source, hf_model=model, gpu_memory_gb=16).layout.recompute_as_needed


@pytest.mark.parametrize(
    ("card", "flags", "takes_four_bits"),
    [
        (16, {"dry_run": False}, True),  # a trial of teachers would fail, as these files hold no weights
        (32, {}, False),
        (6, {}, False),  # too small all the same
        (16, {"load_in_4bit": False}, False),
        (16, {"method": "opd-v", "rollout_url": "server"}, False),
    ],
)
def test_4_bits_are_chosen_only_where_they_alone_fit(
    planned, write_source, tiny_model, tmp_path, card, flags, takes_four_bits
):
    without_weights = shutil.ignore_patterns("*.safetensors")
    model = shutil.copytree(tiny_model("qwen3_vl"), tmp_path / "8b", ignore=without_weights)
    true_config("Qwen3-VL-8B").save_pretrained(model)
    settings = planned(write_source(), hf_model=model, bf16=True, gpu_memory_gb=card, **flags)
    assert (settings.lora_rank, settings.load_in_4bit) == (16, takes_four_bits)


@pytest.mark.parametrize("encoder", [{}, {"vision_encoder": "trained", "encoder_lr_scale": 0.3}])
def test_a_run_with_no_stored_choices_keeps_the_values_that_it_began_with(tmp_path, encoder):
    began_with = {"method": "opd-v", "lr_warmup_iters": 0, "adam_beta1": 0.9, "positive_view": "zoom"}
    began_with |= encoder
    RUN_FOLDER.write(tmp_path / "config.json", {"settings": began_with})
    recipe = {"method": "opd-v", "lr_warmup_iters": 8, "adam_beta1": 0.3, "train_iters": 24}
    assert choices_of_begun_run(tmp_path, recipe, {}).flags == recipe | began_with
