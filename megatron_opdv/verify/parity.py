"""Compares a few steps of the trainer with the plain implementation, by what the run folder holds.

The plain implementation is `PlainTrainer`, the same method in transformers alone. A `Case` is a model,
data rows and fixed responses on disk, which both can replay.
"""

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

_LR = 3e-3  # large enough for a step to show in the weights
_ADAM_EPS = 1e-4  # keeps Adam from turning the rounding noise of a zero gradient into a full step
_WEIGHT_DECAY = 0.1
_CLIP_GRAD = 0.02  # low enough that the gradient is clipped

# The same optimizer settings, for the trainer and for `PlainTrainer`.
FLAGS = f"--lr {_LR} --adam-eps {_ADAM_EPS} --weight-decay {_WEIGHT_DECAY} --clip-grad {_CLIP_GRAD}".split()
FLAGS += ["--lr-warmup-iters=0", "--save-interval=1"]
PLAIN_OPTIONS = {"lr": _LR, "eps": _ADAM_EPS, "weight_decay": _WEIGHT_DECAY, "clip": _CLIP_GRAD}


@dataclass(frozen=True)
class Outcome:
    """What a short run produced, in a form that the trainer and the plain implementation share."""

    losses: list[float]  # one a step
    norms: list[float]  # the gradient's norm before clipping, one a step
    # By kind, then by Hugging Face name. "gradient" is the first step's clipped gradient; "student" and
    # "teacher" are the weights after the last step. A frozen teacher is left out.
    tensors: dict[str, dict[str, Tensor]]


def awkward_case(folder: Path, model: Path) -> Case:
    """Write a case of three steps that is full of edge cases, for the Hugging Face folder `model`.

    Its rows have one, two and no images. Responses are ragged and repeated, and some steps leave a
    data-parallel replica with no image or no row.
    """
    rows = [
        ("<image>\nWhat is on the sign?", [(70, 45)], [(26, 22)]),
        ("Compare <image> with <image>, please.", [(33, 60), (40, 40)], [(30, 50), (20, 20)]),
        ("No picture here: what is two and two?", [], []),
        ("<image>Which one?", [(16, 90)], [(48, 17)]),
    ]
    repeated, one_token = random_responses([6, 1], seed=1)  # ids 256 and 258, below, are special tokens
    first_step = {
        0: random_responses([70, 2, 9], seed=0),
        1: [repeated, one_token, repeated, [22, 258]],
        2: random_responses([4], seed=2),
    }
    second_step = {
        2: random_responses([3, 5], seed=3),
        3: [*random_responses([8, 13], seed=4), [22, 256, 258]],
    }
    third_step = {0: random_responses([11, 5], seed=5)}
    return write_case(folder, model, rows, [first_step, second_step, third_step])


def wide_case(folder: Path, model: Path) -> Case:
    """Write a case of one step on many different tokens, over which rounding noise has a steady size."""
    rows = []
    for row in range(11):
        width = 24 + row % 3 * 8
        rows.append((f"<image>{row}?", [(width, 32)], [(16, 24)]))
    rows.append(("<image>And this larger one?", [(64, 64)], [(64, 56)]))
    step = {row: random_responses([24], seed=row) for row in range(len(rows))}
    return write_case(folder, model, rows, [step])


def plain_outcome(case: Case, plain: PlainTrainer) -> Outcome:
    """Train the plain implementation on all of the case's steps, and return what it produced."""
    losses = []
    norms = []
    tensors = {}
    for responses in case.steps:
        loss, norm = plain.step(responses)
        losses.append(loss)
        norms.append(norm)
        if "gradient" not in tensors:
            tensors["gradient"] = {
                _stored_name(name): weight.grad.float().cpu().clone()
                for name, weight in plain.trained.items()
            }

    models = {"student": plain.student}
    if not plain.frozen:
        models["teacher"] = plain.teacher
    for kind, model in models.items():
        tensors[kind] = {
            _stored_name(name): model.get_parameter(name).detach().float().cpu() for name in plain.trained
        }
    return Outcome(losses, norms, tensors)


def _stored_name(parameter_name: str) -> str:
    """Remove the adapter's name, which PEFT has in its parameters' names but not in its files."""
    return parameter_name.replace(".default.", ".")


def run_outcome(run: Path) -> Outcome:
    """Read what the trainer produced from a run folder, which must have its first and last checkpoint."""
    lines = (run / "metrics.jsonl").read_text().splitlines()
    metrics = [json.loads(line) for line in lines]
    first = read_checkpoint(run / "iter_0000001")
    last = read_checkpoint(run / f"iter_{len(metrics):07d}")

    # After one step, Adam's first moment is a tenth of the gradient, as beta1 is 0.9.
    tensors = {"gradient": {name: moment * 10 for name, moment in first["exp_avg"].items()}}
    for kind in ("student", "teacher"):
        if kind in last:
            tensors[kind] = last[kind]
    return Outcome(
        losses=[step["loss"] for step in metrics],
        norms=[step["grad_norm"] for step in metrics],
        tensors=tensors,
    )


def read_checkpoint(path: Path) -> dict[str, dict[str, Tensor]]:
    """Read every tensor of an `iter_` folder with PyTorch alone.

    Returns:
        The tensors as matrices, by kind (such as "student" or "exp_avg") and then by Hugging Face name.
    """
    entries = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
    tensors = {}
    for key, entry in entries.items():
        if isinstance(entry, dcp.TensorStorageMetadata):
            tensors[key] = torch.empty(entry.size, dtype=entry.properties.dtype)
    with warnings.catch_warnings(action="ignore"):
        dcp.load(tensors, checkpoint_id=path, no_dist=True)

    by_kind: dict[str, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        kind, name = key.split("/")[:2]
        by_kind.setdefault(kind, {})[name] = tensor
    return by_kind


def relative_errors(actual: Outcome, expected: Outcome) -> dict[str, float]:
    """Return the relative error of each step's loss and gradient norm, and of each tensor.

    The keys are such as "loss/1", "grad_norm/1" and "gradient/lm_head.weight".

    Raises:
        KeyError: If only one of the outcomes has some tensor.
    """
    errors = _step_errors("loss", actual.losses, expected.losses)
    errors |= _step_errors("grad_norm", actual.norms, expected.norms)
    for kind, actual_tensors in actual.tensors.items():
        expected_tensors = expected.tensors[kind]
        for name in actual_tensors.keys() | expected_tensors.keys():
            # A key bias has no true gradient, as the softmax ignores it: judge it by the query bias's.
            scale = expected_tensors[name.replace("k_proj.bias", "q_proj.bias")].norm()
            difference = actual_tensors[name].flatten() - expected_tensors[name].flatten()
            errors[f"{kind}/{name}"] = float(difference.norm() / scale)
    return errors


def _step_errors(metric: str, actual: list[float], expected: list[float]) -> dict[str, float]:
    """Return one metric's error at each step. It is absolute where the expected value is about 0."""
    errors = {}
    for step, (value, reference) in enumerate(zip(actual, expected, strict=True), start=1):
        scale = abs(reference) if abs(reference) > 1e-6 else 1
        errors[f"{metric}/{step}"] = abs(value - reference) / scale
    return errors


def gradient_error(actual: Outcome, expected: Outcome) -> float:
    """Return the mean relative error of the parameters' gradients at the first step."""
    errors = relative_errors(actual, expected)
    return fmean(error for name, error in errors.items() if name.startswith("gradient/"))
