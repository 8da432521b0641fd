"""Three steps of the trainer against the plain implementation, judged by what the run folder holds."""

import json
import warnings
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from megatron_opdv.verify.cases import Case, random_responses, write_case
from megatron_opdv.verify.plain import PlainTrainer

# Steps large enough to show in the weights, a clip that bites, and an epsilon that keeps Adam from
# turning the rounding noise of a zero gradient into a full step.
_LR, _EPS, _DECAY, _CLIP = 3e-3, 1e-4, 0.1, 0.02
FLAGS = f"--lr {_LR} --adam-eps {_EPS} --weight-decay {_DECAY} --clip-grad {_CLIP}".split()
FLAGS += ["--lr-warmup-iters=0", "--save-interval=1"]
PLAIN_OPTIONS = {"lr": _LR, "eps": _EPS, "weight_decay": _DECAY, "clip": _CLIP}


@dataclass(frozen=True)
class Outcome:
    losses: list[float]
    norms: list[float]
    tensors: dict[str, dict[str, Tensor]]  # the first step's clipped gradient; the last student and teacher


def awkward_case(folder: Path, model: Path) -> Case:
    """One, two and no images; ragged and repeated responses; steps that leave a replica no image or row."""
    rows = [
        ("<image>\nWhat is on the sign?", [(70, 45)], [(26, 22)]),
        ("Compare <image> with <image>, please.", [(33, 60), (40, 40)], [(30, 50), (20, 20)]),
        ("No picture here: what is two and two?", [], []),
        ("<image>Which one?", [(16, 90)], [(48, 17)]),
    ]
    twins = random_responses([6, 1], seed=1)
    first = {
        0: random_responses([70, 2, 9], seed=0),
        1: [*twins, twins[0], [22, 258]],
        2: random_responses([4], seed=2),
    }
    second = {2: random_responses([3, 5], seed=3), 3: [*random_responses([8, 13], seed=4), [22, 256, 258]]}
    return write_case(folder, model, rows, [first, second, {0: random_responses([11, 5], seed=5)}])


def wide_case(folder: Path, model: Path) -> Case:
    """One step on many different tokens, over which rounding noise has a steady size."""
    rows = [(f"<image>{row}?", [(24 + row % 3 * 8, 32)], [(16, 24)]) for row in range(11)]
    rows.append(("<image>And this larger one?", [(64, 64)], [(64, 56)]))
    return write_case(folder, model, rows, [{row: random_responses([24], row) for row in range(12)}])


def plain_outcome(case: Case, plain: PlainTrainer) -> Outcome:
    figures = [plain.step(case.steps[0])]
    gradient = {name: weight.grad.float().cpu().clone() for name, weight in plain.trained.items()}
    figures += [plain.step(step) for step in case.steps[1:]]
    models = {"student": plain.student} | ({} if plain.frozen else {"teacher": plain.teacher})
    weights = {
        kind: {name: model.get_parameter(name).detach().float().cpu() for name in plain.trained}
        for kind, model in models.items()
    }
    tensors = {  # PEFT's parameters have the adapter's name in theirs, and its files do not
        kind: {name.replace(".default.", "."): tensor for name, tensor in each.items()}
        for kind, each in {"gradient": gradient, **weights}.items()
    }
    return Outcome([loss for loss, _ in figures], [norm for _, norm in figures], tensors)


def run_outcome(run: Path) -> Outcome:
    metrics = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    first, last = (read_checkpoint(run / f"iter_{step:07d}") for step in (1, len(metrics)))
    # After one step, Adam's first moment is a tenth of the gradient.
    tensors = {"gradient": {name: moment * 10 for name, moment in first["exp_avg"].items()}}
    tensors |= {kind: last[kind] for kind in ("student", "teacher") if kind in last}
    return Outcome([each["loss"] for each in metrics], [each["grad_norm"] for each in metrics], tensors)


def read_checkpoint(path: Path) -> dict[str, dict[str, Tensor]]:
    """Every tensor, by kind and Hugging Face name, as a matrix."""
    stored = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
    tensors = {
        key: torch.empty(entry.size, dtype=entry.properties.dtype)
        for key, entry in stored.items()
        if isinstance(entry, dcp.TensorStorageMetadata)
    }
    with warnings.catch_warnings(action="ignore"):
        dcp.load(tensors, checkpoint_id=path, no_dist=True)
    kinds: dict[str, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        kinds.setdefault(key.split("/")[0], {})[key.split("/")[1]] = tensor
    return kinds


def relative_errors(got: Outcome, wanted: Outcome) -> dict[str, float]:
    errors = {}
    for kind, ours, theirs in ("loss", got.losses, wanted.losses), ("grad_norm", got.norms, wanted.norms):
        for step, (one, other) in enumerate(zip(ours, theirs, strict=True), start=1):
            errors[f"{kind}/{step}"] = abs(one - other) / (abs(other) if abs(other) > 1e-6 else 1)
    for kind, tensors in got.tensors.items():
        for name in tensors.keys() | wanted.tensors[kind].keys():
            # A key bias has no true gradient, as the softmax ignores it: judge it by the query bias's.
            scale = wanted.tensors[kind][name.replace("k_proj.bias", "q_proj.bias")].norm()
            difference = tensors[name].flatten() - wanted.tensors[kind][name].flatten()
            errors[f"{kind}/{name}"] = float(difference.norm() / scale)
    return errors


def gradient_error(got: Outcome, wanted: Outcome) -> float:
    """The mean relative error of the parameters' gradients."""
    errors = relative_errors(got, wanted)
    return fmean(error for name, error in errors.items() if name.startswith("gradient/"))
