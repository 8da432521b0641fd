"""The config, identity, checkpoints, split, validations and rollouts of runs of earlier releases."""

import json

import pytest

from megatron_opdv.checkpoint.folders import require_latest
from megatron_opdv.data.collection.row_set import open_set
from megatron_opdv.data.dialect import STANDARD
from megatron_opdv.migrations.checkpoint import image_limits_of_run
from megatron_opdv.migrations.rollouts import data_fingerprint_of_run
from megatron_opdv.migrations.rows import FIRST_RELEASE, dialect_entry, dialect_of
from megatron_opdv.migrations.run_folder import (
    read_run_config,
    upgrade_identity,
    validations_match,
    with_chat_template,
)
from megatron_opdv.migrations.split import split_by_order
from megatron_opdv.models.hub import load_prompt_builder
from tests.processes import lines

pytestmark = pytest.mark.fast


def read_json(path):
    return json.loads(path.read_text())


def test_a_config_of_the_first_release_gains_todays_keys_and_loses_none(first_release, third_release):
    stored = read_json(first_release / "run/config.json")
    config = read_run_config(first_release / "run")
    assert config["spared_steps"] == []
    assert config["settings"] == stored["settings"]
    assert config["identity"].items() >= stored["identity"].items()
    later_keys = read_json(third_release / "full/config.json")["identity"].keys()
    assert later_keys - config["identity"].keys() == {"chat_template"}


def test_the_keys_that_an_identity_lacks_have_what_held_at_the_time(first_release):
    """If a default changes, the old value belongs in the migration."""
    identity = require_latest(first_release / "run").identity
    held_then = {
        "split": None,
        "box_padding": 0,
        "system_prompt": "",
        "enable_thinking": False,
        "column": [],
        "lora_rank": None,
        "student_view": "original",
        "moe_aux_loss_coeff": 0,
        "teacher_temperature": 1,
        "teacher_hf_model": "",
        "real_chats": False,
        "split_by_content": False,
        "opdv_split": "",
        "images_scaled_to": None,
    }
    assert {key: identity[key] for key in held_then} == held_then


def test_an_imported_models_identity_gains_nothing(tmp_path):
    assert upgrade_identity({"hf_model": "m"}) == {"hf_model": "m"}
    assert with_chat_template({"hf_model": "m"}, tmp_path) == {"hf_model": "m"}


def test_the_chat_templates_hash_comes_from_the_runs_copy(first_release):
    identity = require_latest(first_release / "run").identity
    assert "chat_template" not in identity
    upgraded = with_chat_template(identity, first_release / "run/model")
    assert upgraded["chat_template"] == load_prompt_builder(first_release / "model").fingerprint
    assert with_chat_template(identity, first_release / "gone") == identity


def test_only_the_first_release_reads_rows_in_its_own_dialect(first_release, second_release):
    assert dialect_of(require_latest(first_release / "run").identity) == FIRST_RELEASE
    assert dialect_of(require_latest(second_release / "full").identity) == STANDARD
    for dialect in (FIRST_RELEASE, STANDARD):
        assert dialect_of(dialect_entry(dialect)) == dialect


def test_manifests_of_both_versions_have_every_field(first_release, second_release):
    first = require_latest(first_release / "run")
    assert (first.left_out, first.image_limits, first.lora) == (None, None, None)
    assert require_latest(second_release / "full").lora is None
    adapters = require_latest(second_release / "adapters")
    assert adapters.left_out == []
    assert adapters.lora["rank"] == 2


def test_the_first_releases_image_limits_come_from_its_config(first_release):
    path = first_release / "run/config.json"
    config = read_json(path)
    config["settings"] |= {"max_pixels": 4096, "no_image_splitting": True}
    path.write_text(json.dumps(config))
    checkpoint = first_release / "run/iter_0000001"
    assert image_limits_of_run(checkpoint, 1) == {"max_pixels": 4096, "min_pixels": None, "splitting": False}
    assert image_limits_of_run(checkpoint, 0) == {"max_pixels": None, "min_pixels": None, "splitting": True}


def test_the_split_by_order_holds_out_the_rows_that_the_run_scored(second_release):
    rows = open_set([second_release / "data/rows.jsonl"])
    scored = [record["row"] for record in lines(second_release / "full/validation/step_000000.jsonl")]
    split = split_by_order(rows, "70,30")
    assert split.held_out.tolist() == scored
    assert split.training.tolist() == sorted(set(range(10)) - set(scored))

    with_unused = split_by_order(rows, "50,30,20")
    assert with_unused.held_out.tolist() == scored
    assert len(with_unused.training) == 5
    assert split_by_order(rows, None).training.tolist() == list(range(10))


def test_validations_without_a_basis_match_by_rows_answers_and_times(second_release):
    assert not (second_release / "full/validation/basis.json").exists()
    path = second_release / "full/validation/step_000000.jsonl"
    written = path.stat().st_mtime
    answers = [(2, "2"), (4, "4"), (8, "8")]
    assert validations_match([path], answers, rows_modified=written - 1)
    assert not validations_match([path], answers, rows_modified=written + 1)
    assert not validations_match([path], answers[:2], rows_modified=0)
    assert not validations_match([path], [*answers[:2], (8, "9")], rows_modified=0)


def test_the_first_releases_rollouts_answer_the_rows_of_their_run(first_release):
    assert "data" not in lines(first_release / "run/rollouts/step_000001.jsonl")[0]
    rows = open_set([first_release / "data/rows.jsonl"])
    assert data_fingerprint_of_run(first_release / "run/rollouts") == rows.fingerprint
    assert data_fingerprint_of_run(first_release / "rollouts") is None  # in no run folder
