"""A run says "Done" only for work that it did, and a later start loses nothing of an earlier one."""

import json
import shutil
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from transformers import AutoProcessor

from megatron_opdv.checkpoint import folders
from megatron_opdv.checkpoint.export import export
from megatron_opdv.config.parser import parse_settings
from megatron_opdv.data.types import View
from megatron_opdv.errors import UserError
from megatron_opdv.models.hub import find_model, load_prompt_builder
from megatron_opdv.report import write_report
from megatron_opdv.training.planning import forecast
from megatron_opdv.training.planning.plan import plan_dry_run
from megatron_opdv.verify.parity import read_checkpoint
from tests.data.test_other_shapes import CASES
from tests.processes import Forked, lines

REQUIRED = ["--hf-model=m", "--data-path=d", "--save=s"]
SHORT = "--rollouts-per-prompt=2", "--max-response-length=2"


def planned(command):
    return plan_dry_run(parse_settings([*command, "--dry-run"]))


@pytest.fixture
def own_rows(held_out_rows, tmp_path):
    """A copy with its own images, which a test may damage."""
    rows = held_out_rows
    folder = shutil.copytree(rows.parent, tmp_path / "rows")
    (folder / "rows.jsonl").write_text(rows.read_text().replace(f"{rows.parent}/", ""))
    return folder / "rows.jsonl"


def cut(rows, *indices):
    """Cut these rows' images short. The header stays, so only decoding finds the damage."""
    for index in indices:
        path = rows.with_name(f"{index}.png")
        path.write_bytes(path.read_bytes()[:900])


@pytest.fixture(scope="module")
def finished(flags, tmp_path_factory):
    """The folder of a run of six steps, with checkpoints at 2, 4 and 6."""
    run = tmp_path_factory.mktemp("finished")
    assert "Done" in Forked("train", *flags(run, *SHORT, "--save-interval=2", "--max-pixels=1024")).ends()
    return run


@pytest.fixture
def run(finished, tmp_path):
    """A copy of `finished`, which a test may change."""
    return shutil.copytree(finished, tmp_path / "run")


def test_rows_with_no_image_are_refused_and_a_flag_maps_them(flags, tmp_path):
    command = flags(tmp_path, "--data-path", CASES / "no_row_has_an_image.jsonl")
    for more in "--positive-view=original", "--method=sft":
        with pytest.raises(UserError, match=r"no row has an image.*--column images=img_path"):
            planned([*command, more])
    assert (
        len(planned([*command, "--method=sft", "--column=images=img_path"]).data.schedule.checked.lengths)
        == 4
    )


@pytest.mark.parametrize("steps", [2, 3, 6])
def test_steps_with_no_row_are_said_and_stop_the_run(flags, own_rows, tmp_path, steps):
    cut(own_rows, *range(5))
    command = (
        "train",
        *flags(tmp_path / "run", "--data-path", own_rows, "--on-bad-row=skip", f"--train-iters={steps}"),
    )
    status, output = Forked(*command).result()
    assert status and "step 2 is skipped: all its rows are bad" in output
    assert "not finite. Lower" not in output and "Done" not in output and "Traceback" not in output
    assert len(lines(tmp_path / "run/metrics.jsonl")) == min(3, steps)
    assert Forked(*command).result()[0] and not (tmp_path / "run/finished").exists()


@pytest.mark.parametrize("bad", [[1, 3], range(5)])
def test_unreadable_held_out_rows_are_listed_and_not_scored(flags, own_rows, tmp_path, bad):
    cut(own_rows, *bad)
    more = "--valid-data-path", own_rows, "--on-bad-row=skip", "--train-iters=2"
    assert (
        f"{len(bad)} held-out row(s) are not scored"
        in Forked("train", *flags(tmp_path, *SHORT, *more)).ends()
    )
    assert [each["row"] for each in lines(tmp_path / "bad_held_out_rows.jsonl")] == list(bad)
    last = lines(tmp_path / "metrics.jsonl")[-1]
    assert (last["eval/rows"], last["eval/accuracy"] is None) == (5 - len(bad), len(bad) == 5)


def test_a_finished_run_as_load_needs_finetune_or_more_steps(flags, finished, tmp_path):
    command = "train", *flags(tmp_path, *SHORT, "--load", finished)
    message = Forked(*command).ends(2)
    assert "--finetune" in message and "--train-iters" in message and not (tmp_path / "finished").exists()
    output = Forked(*command, "--finetune", "--train-iters=1").ends()  # its only step is in the warm-up
    assert output.index("nothing will be learnt") < output.index("step 1/1") < output.index("learnt nothing")
    assert "Done" not in output and "Warning" not in output
    new, old = read_checkpoint(tmp_path / "iter_0000001"), read_checkpoint(finished / "iter_0000006")
    for kind in ("student", "teacher"):
        torch.testing.assert_close(new[kind], old["student"], rtol=0, atol=0)
    assert folders.latest(tmp_path).updates == 1


def test_what_a_start_would_ignore_or_wipe_is_refused(flags, run):
    with pytest.raises(UserError, match="would be ignored, as the run is at step 6"):
        planned(flags(run, "--load", run / "iter_0000002"))
    file = run / "iter_0000006/__0_0.distcp"
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(UserError, match="iter_0000006 is damaged"):
        planned(flags(run))
    (run / folders.TRACKER).unlink()
    for step in (6, 4, 2):
        shutil.rmtree(folders.path_of(run, step))
        with pytest.raises(UserError, match="has lost its last checkpoint"):
            planned(flags(run))


def test_a_resume_keeps_old_checkpoints_and_drops_a_cut_line(flags, run):
    with (run / "metrics.jsonl").open("ab") as file:
        file.write(b'{"step": 7, "lo\n\0\xff')
    for steps in (7, 8, 9):
        Forked("train", *flags(run, *SHORT, f"--train-iters={steps}")).ends()
    assert folders.saved_steps(run) == [2, 4, 6, 8, 9]
    assert [each["step"] for each in lines(run / "metrics.jsonl")] == list(range(1, 10))


def test_a_row_that_turns_bad_or_good_moves_no_other(flags, own_rows, tmp_path):
    def order():
        schedule = planned(command).data.schedule
        return [schedule.rows(step) for step in range(2, 7)]

    command = flags(
        tmp_path / "run", *SHORT, "--data-path", own_rows, "--on-bad-row=skip", "--exit-interval=1"
    )
    own_rows.with_name("0.png").rename(tmp_path / "0.png")
    Forked("train", *command).ends()
    before = order()
    (tmp_path / "0.png").rename(own_rows.with_name("0.png"))
    own_rows.with_name("3.png").unlink()
    assert order() == [[pair for pair in step if pair[1] != 3] for step in before] != before


@pytest.mark.parametrize("release", ["this", "first"])
def test_another_template_or_other_rows_are_refused(flags, run, rows, tiny_model, tmp_path, release):
    if release == "first":
        manifest = json.loads((run / "iter_0000006/opdv.json").read_text())
        del manifest["identity"]["chat_template"], manifest["identity"]["column"]
        (run / "iter_0000006/opdv.json").write_text(json.dumps(manifest))
    model = shutil.copytree(tiny_model("qwen3_vl", True), tmp_path / "model")
    assert planned(flags(run, "--hf-model", model)).start.step == 6
    (model / "chat_template.jinja").write_text("Hello. " + (model / "chat_template.jinja").read_text())
    with pytest.raises(UserError, match="another chat template"):
        planned(flags(run, "--hf-model", model))
    (tmp_path / "other.jsonl").write_text(rows.read_text().replace("What", "Why"))
    saved = run if release == "first" else shutil.copy(run / "rollouts/step_000001.jsonl", tmp_path)
    with pytest.raises(UserError, match="answers other rows"):
        planned(flags(tmp_path / "new", "--data-path", tmp_path / "other.jsonl", "--replay-rollouts", saved))


def test_log_and_report_name_the_best_step(flags, run):
    metrics = lines(run / "metrics.jsonl")
    for step, accuracy in {2: 0.43, 4: 0.79, 6: 0.38}.items():
        metrics[step - 1]["eval/accuracy"] = accuracy
    (run / "metrics.jsonl").write_text("".join(json.dumps(each) + "\n" for each in metrics))
    write_report([run], run / "report.html")
    log = Forked("train", *flags(run, *SHORT, "--train-iters=7")).ends()
    for text in log, (run / "report.html").read_text():
        assert "is worse than the best" in text and "79% at step 4" in text and "iter_0000004" in text
    assert "Done" not in log


@pytest.mark.parametrize(
    ("more", "said"),
    [
        ("--train-iters=10", "as long as the run"),
        ("--train-iters=1", "nothing will be learnt"),
        ("--lr=0", "nothing will be learnt"),
        ("--lr-warmup-fraction=1", "as long as the run"),
        ("--lr-decay-style=linear --lr-decay-iters=20", "0 after step 20"),
    ],
)
def test_a_schedule_that_learns_little_is_said(more, said):
    assert said in forecast.schedule_warning(parse_settings([*REQUIRED, *more.split()]))
    assert forecast.schedule_warning(parse_settings(REQUIRED)) is None


def test_the_warm_up_as_a_share(flags, tmp_path):
    command = [flag for flag in flags(tmp_path, *SHORT, "--train-iters=4") if "warmup" not in flag]
    Forked("train", *command, "--lr-warmup-fraction=0.625").ends()
    assert [each["lr"] for each in lines(tmp_path / "metrics.jsonl")] == pytest.approx(
        [0, 1.2e-3, 2.4e-3, 3e-3]
    )


def test_the_disk_is_checked_against_what_checkpoints_really_take(flags, finished, tmp_path, monkeypatch):
    each = sum(
        tensor.nbytes
        for kind in read_checkpoint(finished / "iter_0000006").values()
        for tensor in kind.values()
    )
    for more, count in ("--keep-checkpoints=2", 3), ("--keep-checkpoints=0", 6):
        plan = plan_dry_run(parse_settings(flags(tmp_path / "a/b", "--save-interval=1", more)))
        monkeypatch.setattr(shutil, "disk_usage", lambda _, count=count: SimpleNamespace(free=count * each))
        forecast.check_disk(plan)
        monkeypatch.setattr(
            shutil, "disk_usage", lambda _, count=count: SimpleNamespace(free=count * each - 1)
        )
        with pytest.raises(UserError, match="--keep-checkpoints"):
            forecast.check_disk(plan)


@pytest.mark.parametrize("release", ["this", "first"])
@pytest.mark.parametrize(
    "name", ["tokenizer.json", "chat_template.jinja", "config.json", "untrained.safetensors"]
)
def test_an_export_names_a_damaged_file(run, tmp_path, name, release):
    if release == "first":
        index = json.loads((run / "model/opdv_tensors.json").read_text())
        del index["files"]
        (run / "model/opdv_tensors.json").write_text(json.dumps(index))
    path = run / "model" / name
    for damage in (lambda: path.write_bytes(path.read_bytes()[:100]), path.unlink):
        damage()
        with pytest.raises(UserError, match=f"{name.split('.')[0]}.* is missing or damaged"):
            export(run, tmp_path / "hf")
    assert not (tmp_path / "hf").exists()


@pytest.mark.parametrize(
    ("family", "limit"),
    [("qwen3_vl", "--max-pixels=1024"), ("qwen3_vl", "--min-pixels=4096"), ("smolvlm", "--max-pixels=256"),
     ("smolvlm", "--no-image-splitting")],
)  # fmt: skip
def test_an_export_resizes_as_training_did(flags, tiny_model, tmp_path, family, limit):
    source = tiny_model(family)
    command = flags(tmp_path / "run", *SHORT, "--hf-model", source, "--train-iters=1", limit)
    Forked("train", *command).ends()
    view = View("<image>?", (Image.radial_gradient("L").resize((50, 40)).convert("RGB"),))
    trained, untouched = (
        load_prompt_builder(source, parse_settings(command).image_limits).build(view),
        load_prompt_builder(source).build(view),
    )
    assert len(trained.token_ids) != len(untouched.token_ids)
    for name, wanted in {"run's": trained, "source's": untouched}.items():
        export(tmp_path / "run", tmp_path / name, source_limits=name == "source's")
        text = load_prompt_builder(source)._render(view)
        got = AutoProcessor.from_pretrained(tmp_path / name)(
            text=[text], images=[[*view.images]], return_tensors="pt"
        )
        assert torch.equal(got["input_ids"][0], wanted.token_ids)
        assert torch.equal(got["pixel_values"], wanted.pixels["pixel_values"])


def test_rows_that_would_train_wrongly_or_crash_are_found_at_the_start(flags, rows, tmp_path):
    def with_first(**changes):
        (tmp_path / "r.jsonl").write_text(json.dumps(lines(rows)[0] | changes))
        return flags(tmp_path / "run", "--data-path", tmp_path / "r.jsonl")

    with pytest.raises(UserError, match=r"line 1: its answer holds the model's special token <\|im_end"):
        planned([*with_first(answer="a <|im_end|> b"), "--method=sft"])
    with pytest.raises(UserError, match="line 1: its teacher's prompt has"):
        planned([*with_first(bbox=[0, 0, 30, 40]), "--max-prompt-length=60", "--max-pixels=4096"])
    pq.write_table(pa.Table.from_pylist(lines(rows)), tmp_path / "r.parquet", row_group_size=1)
    content = (tmp_path / "r.parquet").read_bytes()
    (tmp_path / "r.parquet").write_bytes(content[:4] + b"\xff" * 200 + content[204:])
    with pytest.raises(UserError, match="is damaged"):
        planned(flags(tmp_path / "run", "--data-path", tmp_path / "r.parquet"))


def test_all_of_megatrons_other_flags_are_listed_with_their_reasons():
    harmless = [
        "--log-interval",
        "1",
        "--hidden-dropout=0.0",
        "--use-mcore-models",
        "--optimizer",
        "adam",
    ]
    assert parse_settings([*REQUIRED, *harmless]) == parse_settings(REQUIRED)
    with pytest.raises(UserError) as refusal:
        parse_settings(
            [*REQUIRED, "--cp-comm-type=p2p", "--fp16", "--num-layers", "3", "--seq-length=9", "--lrr"]
        )
    reasons = ["context parallelism", "--bf16", "model's shape", "--max-prompt-length", "Did you mean --lr?"]
    assert all(map(str.__contains__, str(refusal.value).splitlines(), reasons))
    assert len(str(refusal.value).splitlines()) == 5


def test_the_text_configs_end_token_stops_a_response(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model("qwen3_5"), tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    config["text_config"]["eos_token_id"] = 256
    (model / "config.json").write_text(json.dumps(config))
    assert find_model(model).end_ids == (258, 256)
