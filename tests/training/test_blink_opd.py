"""BlinkOPD against its definition in plain transformers, with whole logits and no mixed hidden state."""

import json
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache

import pytest
import torch
from transformers import AutoModelForImageTextToText

from megatron_opdv.config.parser import parse_settings
from megatron_opdv.errors import UserError
from megatron_opdv.models.hub import find_model
from megatron_opdv.storage import write_records
from megatron_opdv.verify import parity
from megatron_opdv.verify.cases import random_responses
from megatron_opdv.verify.plain import PlainTrainer
from tests.conftest import FAMILIES
from tests.peft_names import LoraConfig, get_peft_model
from tests.processes import Forked, batched_runs, lines, train_each
from tests.rollout.conftest import fake_server  # noqa: F401
from tests.run.test_resume import assert_same_run
from tests.training.batches.test_sampling import COUNTER
from tests.training.layouts import CP, EP, OVERLAP, PP, SP, TOLERANCE, TP

GLANCE_TOKENS = 6
BLINK = "--method=blink-opd", f"--max-response-length={GLANCE_TOKENS}"


class PlainBlinkOpd(PlainTrainer):
    """A response agrees with the glance if it has the same tokens."""

    ema_rate = 0
    contrast_gain = 3.4
    first_glance_gain = 2
    temperature = 1

    def __init__(self, model, data, **options):
        super().__init__(model, data, **options)
        self.source = find_model(options.get("teacher") or model)
        self.glances = {}

    def eyes_open(self, row):
        return self.inputs(row["problem"], self.images(row["teacher_images"]), self.teacher_processor)

    def glance(self, row):
        """The teacher's greedy tokens on the crop, from a whole forward pass for each."""
        if row["problem"] not in self.glances:
            prompt = self.eyes_open(row)
            ids = []
            while len(ids) < GLANCE_TOKENS and not set(ids) & set(self.source.end_ids):
                logits = self.logits(self.teacher, prompt, [*ids, 0])[-1]
                logits[list(self.source.banned_ids)] = -torch.inf
                ids.append(int(logits.argmax()))
            self.glances[row["problem"]] = ids
        return self.glances[row["problem"]]

    def logits_with_eyes_closed(self, prompt, ids):
        """The teacher's logits without the image's tokens. All others keep their positions."""
        token_ids = torch.cat([prompt["input_ids"], torch.tensor([ids[:-1]], dtype=torch.long)], dim=1)
        is_visual = token_ids == self.teacher.config.image_token_id
        positions = torch.arange(token_ids.shape[1])[None]
        if "image_grid_thw" in prompt:
            positions, _ = self.teacher.model.get_rope_index(
                token_ids, mm_token_type_ids=is_visual.long(), image_grid_thw=prompt["image_grid_thw"]
            )
        kept_ids = token_ids[:, ~is_visual[0]]
        output = self.teacher(
            input_ids=kept_ids,
            position_ids=positions[..., ~is_visual[0]],
            attention_mask=torch.ones_like(kept_ids),  # or a jump in the positions would start a new sequence
            use_cache=False,
        )
        return output.logits[0, -len(ids) :]

    def token_losses(self, row, group):
        student_prompt = self.inputs(row["problem"], self.images(row["images"]))
        teacher_prompt = self.eyes_open(row)
        for ids in group:
            eyes_open = self.logits(self.teacher, teacher_prompt, ids).log_softmax(-1)
            eyes_closed = self.logits_with_eyes_closed(teacher_prompt, ids).log_softmax(-1)
            gain = self.contrast_gain
            if ids != self.glance(row):
                gain *= self.first_glance_gain
            target = (eyes_open + gain * (eyes_open - eyes_closed)) / self.temperature
            student = self.logits(self.student, student_prompt, ids)
            yield self.divergence(student.log_softmax(-1), target.log_softmax(-1))


@dataclass(frozen=True)
class Run:
    """One training run to compare."""

    processes: int
    family: str
    flags: str = ""
    variant: str = ""  # adapters, teacher (a wider, frozen one), or gains (others, and a temperature)


QUICK = [Run(1, "qwen3_vl"), Run(1, "qwen3_vl", variant="adapters"), Run(4, "qwen3_vl", f"{TP} {PP}")]
SLOW = [
    *(Run(1, family) for family in FAMILIES if family != "qwen3_vl"),
    *(Run(1, "qwen3_vl", variant=variant) for variant in ("teacher", "gains")),
    Run(4, "qwen3_5", f"{TP} {PP} {SP} --micro-batch-size=1"),
    Run(4, "smolvlm", f"{TP} {PP}"),
    Run(4, "qwen3_vl", f"{TP} {PP}", "adapters"),
    Run(4, "qwen3_vl", f"{CP} {PP}", "teacher"),
    Run(2, "qwen3_vl", CP),
    Run(2, "qwen3_vl", f"{OVERLAP} --micro-batch-size=1"),
    Run(2, "qwen3_vl_moe", EP),
    *(Run(1, family) for family in ("qwen2_5_vl", "gemma3", "gemma4_unified")),
    # Its logits are capped, so the views' states cannot be mixed.
    Run(1, "gemma4", variant="gains"),
    Run(2, "gemma4", f"{TP} {SP}"),
]


def with_glances_as_responses(case, plain):
    """Return the case with other responses: each group has the teacher's own answer between random ones."""
    steps = []
    records = []
    for step, groups in enumerate(case.steps, start=1):
        steps.append({})
        for row in groups:
            first, last = random_responses([5, 1 + row], seed=10 * step + row)
            steps[-1][row] = [first, plain.glance(plain.rows[row]), last]
            records += [{"step": step, "row": row, "response_ids": ids} for ids in steps[-1][row]]
    write_records(case.rollouts, records)
    return replace(case, steps=steps)


@pytest.fixture(scope="module")
def prepared(tiny_model, tmp_path_factory):
    """prepared(family, variant) is a case, the variant's flags, and what plain transformers gets."""

    @cache
    def prepare(family, variant):
        folder = tmp_path_factory.mktemp("case")
        case = parity.awkward_case(folder, tiny_model(family, True))
        options = {}
        flags = []
        if variant == "adapters":
            torch.manual_seed(0)
            config = LoraConfig(r=3, lora_alpha=2, target_modules="all-linear", init_lora_weights=False)
            model = AutoModelForImageTextToText.from_pretrained(case.model)
            get_peft_model(model, config).save_pretrained(folder / "peft")
            options["adapter"] = folder / "peft"
            flags.append(f"--lora-init={options['adapter']}")
        if variant == "teacher":
            options["teacher"] = tiny_model(family, wide=True)
            flags.append(f"--teacher-hf-model={options['teacher']}")
        plain = PlainBlinkOpd(case.model, case.data, **options, **parity.PLAIN_OPTIONS)
        if variant == "gains":
            plain.contrast_gain = 1.5
            plain.first_glance_gain = 1
            plain.temperature = 0.7
            flags += ["--contrast-gain=1.5", "--first-glance-gain=1", "--teacher-temperature=0.7"]
        case = with_glances_as_responses(case, plain)
        return case, flags, parity.plain_outcome(case, plain)

    return prepare


@pytest.fixture(scope="module")
def folder_of(prepared, request):
    """folder_of(run) is the run's folder. The first call trains all the selected runs of its size."""

    def command_of(run, folder):
        case, flags, _ = prepared(run.family, run.variant)
        return [*case.flags(folder), *BLINK, *flags, *run.flags.split(), *parity.FLAGS, "three_steps"]

    return batched_runs(request, command_of)


@pytest.mark.parametrize(
    "run", [*QUICK, *(pytest.param(run, marks=pytest.mark.slow) for run in SLOW)], ids=str
)
def test_three_steps_agree_with_transformers(run, folder_of, prepared):
    folder = folder_of(run)
    _, _, wanted = prepared(run.family, run.variant)
    got = parity.run_outcome(folder)
    errors = parity.relative_errors(got, wanted)
    print(f"{run}: largest error {max(errors.values()):.1e}")
    assert {name: error for name, error in errors.items() if not error < TOLERANCE} == {}

    first = parity.read_checkpoint(folder / "iter_0000001")["student"]
    moves = [(weight - first[name]).norm() / weight.norm() for name, weight in got.tensors["student"].items()]
    assert torch.tensor(moves).median() > 3 * TOLERANCE  # or the weights' agreement would say nothing

    agreements = [metrics.get("glance_agreement") for metrics in lines(folder / "metrics.jsonl")]
    glanced_rows = [[record["row"] for record in lines(path)] for path in sorted(folder.glob("glances/*"))]
    if run.variant == "gains":
        assert agreements == [None] * 3 and glanced_rows == []
    else:
        assert glanced_rows == [[0, 1, 2], [3]]
        for agreement, path in zip(agreements, sorted(folder.glob("rollouts/*")), strict=True):
            records = lines(path)
            assert agreement == sum(record["agrees_with_glance"] for record in records) / len(records)
            # Without an image a glance may be one letter, which a random response can give too.
            with_images = [record["agrees_with_glance"] for record in records if record["row"] != 2]
            assert with_images == [False, True, False] * (len(with_images) // 3)


def assert_trained_as_plain(run, case):
    """Check a run's losses, gradient norms and glances against plain transformers on the same responses."""
    plain = PlainBlinkOpd(case.model, case.data, **parity.PLAIN_OPTIONS)
    metrics = lines(run / "metrics.jsonl")
    assert len(metrics) == 3
    for step, path in zip(metrics, sorted(run.glob("rollouts/*")), strict=True):
        groups = defaultdict(list)
        for record in lines(path):
            groups[record["row"]].append(record["response_ids"])
        assert (step["loss"], step["grad_norm"]) == pytest.approx(plain.step(groups), rel=TOLERANCE)

    glances = [record for path in sorted(run.glob("glances/*")) for record in lines(path)]
    assert sorted(record["row"] for record in glances) == [0, 1, 2, 3]
    for record in glances:
        ids = plain.glance(plain.rows[record["row"]])
        assert record["text"] == plain.processor.tokenizer.decode(ids, skip_special_tokens=True)


def sampling_flags(case, run):
    """Three steps of two rows, so that the second step's rows meet a student that has moved."""
    flags = [flag for flag in case.flags(run) if "replay" not in flag]
    return [*flags, *BLINK, *parity.FLAGS, "--train-iters=3", "--global-batch-size=2"]


def test_with_the_embedded_sampler_and_a_resume(tiny_model, tmp_path):
    case = parity.awkward_case(tmp_path / "case", tiny_model("qwen3_vl", True))
    whole = sampling_flags(case, tmp_path / "whole")
    resumed = sampling_flags(case, tmp_path / "resumed")
    commands = [whole, [*resumed, "--exit-interval=2"], resumed]
    assert train_each(1, commands, tmp_path) == [None] * 3
    assert_trained_as_plain(tmp_path / "resumed", case)
    assert_same_run(tmp_path / "whole", tmp_path / "resumed")


@pytest.mark.slow
def test_with_a_server_the_glance_is_still_the_teachers(fake_server, tmp_path):  # noqa: F811
    server = fake_server()
    case = parity.awkward_case(tmp_path / "case", server.model.folder)
    more = f"--rollout-url={server.url}", "--max-logprob-gap=99"  # the stand-in's responses are made up
    Forked(*sampling_flags(case, tmp_path / "run"), *more, ranks=2).ends()
    assert_trained_as_plain(tmp_path / "run", case)


@pytest.mark.slow
def test_closed_eyes_cost_no_pass_of_the_encoder(flags, tmp_path):
    (tmp_path / "count.py").write_text(COUNTER)
    more = "--method=blink-opd", "--feature-cache-mb=0", "--train-iters=2", "--plugin", tmp_path / "count.py"
    said = Forked("train", *flags(tmp_path / "run", *more)).ends()
    assert said.split().count("encoded") == 2 * 2 * 2  # steps, prompts, and the student's and the open view
    sample = next((tmp_path / "run/samples").glob("*/*"))
    assert sorted(path.name for path in sample.glob("*.jpg")) == ["positive.jpg", "student.jpg"]
    assert json.loads((tmp_path / "run/config.json").read_text())["settings"]["teacher_ema_rate"] == 0


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("--contrast-gain=2", "--contrast-gain has no effect with --method opd-v"),
        ("--method=blink-opd --negative-view=blur", "--negative-view has no effect with --method blink-opd"),
        ("--method=blink-opd --contrast-gain=0 --first-glance-gain=3", "no effect with --contrast-gain 0"),
        ("--method=blink-opd --contrast-gain=-1", "--contrast-gain must be 0 or more"),
    ],
)
def test_flags_without_an_effect_or_out_of_range_are_refused(flags, tmp_path, more, message):
    with pytest.raises(UserError, match=message):
        parse_settings(flags(tmp_path, *more.split()))
