"""The trainer's flags, a class for each topic. Each field declares the flag of its name.

A view is the text and images that a model is shown. A pack is a packed micro-batch, and a group is one prompt
with its responses. The "embedded engine" generates in the trainer's own process.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from megatron_opdv.config.flags import Requirement, flag, megatron_flag, with_flag
from megatron_opdv.errors import UserError

_NOT_REPLAYED = Requirement(lambda settings: not settings.replay_rollouts, "with --replay-rollouts")
_ADAPTERS = Requirement(lambda settings: settings.has_adapters, "without --lora-rank")
_NEW_ADAPTERS = Requirement(
    lambda settings: not settings.lora_init, "with --lora-init, whose adapters give the targets"
)
_OWN_TEACHER = Requirement(
    lambda settings: not settings.teacher_hf_model, "with --teacher-hf-model, which is frozen"
)
_CONTRAST = Requirement(lambda settings: settings.contrast_gain, "with --contrast-gain 0")
_NO_VALIDATION_FILE = Requirement(lambda settings: not settings.valid_data_path, "with --valid-data-path")
_HELD_OUT_ROWS = Requirement(
    lambda settings: settings.has_held_out_rows, "without --valid-data-path or --split"
)
_TRAINED_ENCODER = Requirement(
    lambda settings: settings.vision_encoder == "trained", "without --vision-encoder trained"
)
_FROZEN_ENCODER = Requirement(
    lambda settings: settings.vision_encoder != "trained" or settings.has_frozen_teacher,
    "with --vision-encoder trained, unless the teacher is frozen",
)
_REMOTE_SERVERS = Requirement(
    lambda settings: settings.servers and settings.servers.urls, "without --rollout-url"
)
_DECAY = Requirement(lambda settings: settings.lr_decay_style != "constant", "with --lr-decay-style constant")
_DECAY_OR_WARMUP_FRACTION = Requirement(
    lambda settings: _DECAY.holds(settings) or settings.lr_warmup_fraction is not None, _DECAY.otherwise
)
_WARMUP = Requirement(lambda settings: settings.warmup_steps, "without a warm-up")

_SHARE = re.compile(r"\d{1,9}(\.\d*)?|\.\d+")


@dataclass(frozen=True)
class ImageLimits:
    """Overrides of the model's own image processor settings. The defaults change nothing."""

    max_pixels: int | None = None
    min_pixels: int | None = None
    splitting: bool = True  # False stops SmolVLM from cutting an image into tiles

    @staticmethod
    def of(flags: Mapping[str, Any]) -> ImageLimits:
        """Read the limits from a command's flags, or from a run's stored settings."""
        return ImageLimits(
            max_pixels=flags.get("max_pixels"),
            min_pixels=flags.get("min_pixels"),
            splitting=not flags.get("no_image_splitting"),
        )


@dataclass(frozen=True)
class ChatOptions:
    """What is passed to the model's chat template beside a row's turns."""

    system_prompt: str = ""  # for rows that have no system turn
    enable_thinking: bool = False

    @staticmethod
    def of(flags: Mapping[str, Any]) -> ChatOptions:
        """Read the options from a command's flags, or from a run's stored settings."""
        return ChatOptions(
            system_prompt=flags.get("system_prompt") or "",
            enable_thinking=bool(flags.get("enable_thinking")),
        )


def split_shares(text: str) -> tuple[float, float, float]:
    """Parse Megatron's --split, such as "95,5" or "90,5,5".

    Raises UserError unless there are two or three numbers, of which the first is above 0.

    Returns:
        The shares of the rows for training, for validation and for neither. They sum to 1.
    """
    words = re.split(r"\s*[,/]\s*", text.strip())
    if len(words) not in (2, 3) or not all(_SHARE.fullmatch(word) for word in words):
        raise UserError(f"--split must be the training and the held-out share, as in 95,5; not {text!r}.")
    train = float(words[0])
    held_out = float(words[1])
    unused = float(words[2]) if len(words) == 3 else 0.0
    if not train:
        raise UserError(f"--split {text} leaves nothing to train on. The training share comes first.")
    total = train + held_out + unused
    return train / total, held_out / total, unused / total


@dataclass(frozen=True, kw_only=True)
class MethodSettings:
    """The model, the training method, and the teacher with its views."""

    hf_model: str = flag(help="a Hugging Face hub name or folder")
    method: str = flag(
        "opd-v", "opd-v, blink-opd, vision-opd, seq-kd, json-kd, opsd, va-opd, grpo or sft", fixed=True
    )
    positive_view: str = flag(
        "auto",
        "zoom, framed, sharp, search, repeat or original; auto is zoom on a row with a box, and else sharp "
        "(va-opd: original)",
        fixed=True,
    )
    negative_view: str = flag("mask", "mask, blur, prune or none", fixed=True)
    distill_top_k: int = flag(100, "tokens compared one by one; the rest form one tail", fixed=True)
    jsd_alpha: float = flag(
        0.5, "0 is KL(teacher, student), 1 the reverse", allow_zero=True, maximum=1, fixed=True
    )
    teacher_temperature: float = flag(
        1.0, "below 1 sharpens what the student learns", maximum=100, fixed=True
    )
    contrast_gain: float = flag(
        3.4,
        "how far blink-opd's target moves away from the blind teacher",
        allow_zero=True,
        maximum=100,
        fixed=True,
    )
    first_glance_gain: float = flag(
        2.0,
        "multiplies --contrast-gain where a response's answer is not the teacher's; 1 takes no glance",
        allow_zero=True,
        maximum=100,
        fixed=True,
        requires=[_CONTRAST],
    )
    json_template: str = flag(
        "", "an example of the object that json-kd's teacher fills in", metavar="JSON", fixed=True
    )
    teacher_hf_model: str = flag("", "a frozen teacher with the student's vocabulary", metavar="MODEL")
    teacher_ema_rate: float = flag(
        0.05,
        "how far each step moves the teacher (blink-opd, seq-kd: 0)",
        allow_zero=True,
        maximum=1,
        requires=[_OWN_TEACHER],
    )
    moe_aux_loss_coeff: float = megatron_flag(
        0.0, "weight of the experts' balancing loss", allow_zero=True, fixed=True
    )
    loss_aggregation: str = flag(
        "response", "mean over responses, or over tokens", choices=("response", "token"), fixed=True
    )
    vision_encoder: str = flag(
        "shared", "one frozen encoder, or trained as in the paper", choices=("shared", "trained"), fixed=True
    )
    reward: str = flag("correct", "grpo's reward", fixed=True)
    plugin: tuple[Path, ...] = flag((), "Python files that add methods, views or rewards")

    @property
    def has_frozen_teacher(self) -> bool:
        """Whether the teacher's weights stay as they are: it is another model, or its average never moves."""
        return bool(self.teacher_hf_model) or self.teacher_ema_rate == 0


@dataclass(frozen=True, kw_only=True)
class LoraSettings:
    """Low-rank adapters (LoRA)."""

    lora_rank: int | None = flag(
        None, "train adapters of this rank, and freeze all else", maximum=4096, fixed=True
    )
    lora_alpha: float = flag(32.0, "an adapter adds alpha / rank times B A", fixed=True, requires=[_ADAPTERS])
    lora_targets: tuple[str, ...] = flag(
        (),
        "Hugging Face module names (default: every linear layer of the language model's blocks)",
        metavar="NAME",
        fixed=True,
        requires=[_ADAPTERS, _NEW_ADAPTERS],
    )
    lora_init: Path | None = flag(
        None, "start from a PEFT adapter, with its rank, alpha and targets", metavar="DIR"
    )

    @property
    def has_adapters(self) -> bool:
        """Whether the run trains adapters, new or loaded, on a frozen model."""
        return bool(self.lora_rank or self.lora_init)


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    """The rows, how they are read, and the limits on images and lengths."""

    data_path: tuple[str, ...] = megatron_flag(help="files, folders or patterns; or each after its weight")
    valid_data_path: tuple[str, ...] = megatron_flag(
        (), "held-out rows; those with no answer are scored by agreement"
    )
    split: str | None = megatron_flag(
        None,
        "training and held-out shares of --data-path, as in 95,5",
        fixed=True,
        requires=[_NO_VALIDATION_FILE],
    )
    box_format: str = flag("xyxy", "xyxy, xywh or cxcywh; in pixels, or with -1 or -1000", fixed=True)
    box_padding: float = flag(
        0.0, "grow each side of a box by this share of its size", allow_zero=True, maximum=100, fixed=True
    )
    system_prompt: str = flag("", "for rows with no system turn of their own", metavar="TEXT", fixed=True)
    enable_thinking: bool = flag(False, "let the model think before it answers", fixed=True)
    column: tuple[str, ...] = flag(
        (),
        "read a field from a column of another name, as in images=file_name",
        metavar="FIELD=NAME",
        fixed=True,
    )
    on_bad_row: str = flag("error", "stop, or list the row and go on", choices=("error", "skip"))
    max_pixels: int | None = flag(None, "most pixels of an image (default: as many as fit prompt and GPU)")
    min_pixels: int | None = flag(None, "fewest pixels of an image (Qwen models)")
    teacher_max_pixels: int | None = flag(None, "--max-pixels for the teacher's views")
    no_image_splitting: bool = flag(False, "one tile an image (SmolVLM)")
    max_prompt_length: int = flag(8192, "most tokens in a prompt")
    max_response_length: int = flag(1024, "most tokens in a response")
    num_workers: int = megatron_flag(2, "threads that decode images ahead of the step")
    feature_cache_mb: int = flag(
        0,
        "host memory for a frozen encoder's outputs, from step to step (embedded engine on a CPU: 2048)",
        allow_zero=True,
        requires=[_FROZEN_ENCODER],
    )

    @property
    def has_held_out_rows(self) -> bool:
        """Whether the run has validation rows, from a file or from --split."""
        if self.valid_data_path:
            return True
        if not self.split:
            return False
        _, held_out_share, _ = split_shares(self.split)
        return held_out_share > 0

    @property
    def chat(self) -> ChatOptions:
        """The options for the chat template."""
        return ChatOptions.of(vars(self))

    @property
    def image_limits(self) -> ImageLimits:
        """The limits on the student's images."""
        return ImageLimits.of(vars(self))

    @property
    def teacher_image_limits(self) -> ImageLimits:
        """The limits on the teacher's images: the student's, but for --teacher-max-pixels."""
        return replace(self.image_limits, max_pixels=self.teacher_max_pixels or self.max_pixels)


@dataclass(frozen=True, kw_only=True)
class RolloutSettings:
    """How responses are sampled. A method that samples none refuses all of these."""

    rollouts_per_prompt: int = flag(8, "responses drawn for each prompt")
    temperature: float = flag(
        1.0, "of the responses that are trained on", maximum=100, requires=[_NOT_REPLAYED]
    )
    top_p: float = flag(
        1.0, "draw only from the likeliest tokens that have this mass", maximum=1, requires=[_NOT_REPLAYED]
    )
    replay_rollouts: Path | None = flag(None, "train on saved rollouts: a file, or a run's rollouts/")
    overlap_rollouts: bool = flag(
        False,
        "draw the next step's rollouts while this one trains",
        requires=[_NOT_REPLAYED, _REMOTE_SERVERS],
    )
    max_logprob_gap: float = flag(0.1, "stop when rollout_logprob_gap passes this", requires=[_NOT_REPLAYED])


@dataclass(frozen=True, kw_only=True)
class ColocationSettings:
    """vLLM servers that the trainer starts on its own GPUs."""

    colocate_rollouts: bool = flag(False, "start vLLM on the trainer's GPUs, asleep while the trainer works")
    vllm_flags: str = flag(
        "",
        'more flags for it, as in --vllm-flags="--enforce-eager"',
        requires=[with_flag("colocate_rollouts")],
    )


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings:
    """The run's length, its batches, the learning rate's schedule and AdamW."""

    seed: int = megatron_flag(
        1234,
        "orders the rows, places the masks and draws the responses",
        allow_zero=True,
        maximum=2**32 - 1,
        fixed=True,
    )
    train_iters: int = megatron_flag(130)
    epochs: float | None = flag(
        None,
        "passes over the training rows, in place of --train-iters",
        maximum=10**6,
        requires=[_NOT_REPLAYED],
    )
    global_batch_size: int = megatron_flag(48, "prompts in a step", fixed=True)
    micro_batch_size: int | None = megatron_flag(None, "most prompts in a pack")
    max_tokens_per_pack: int = flag(8192, "tokens in one forward pass; a longer group goes alone")
    lr: float = megatron_flag(
        2e-6, "learning rate (grpo: 1e-6; with adapters, ten times as much)", allow_zero=True
    )
    encoder_lr_scale: float = flag(
        1.0, "the vision encoder's learning rate, as a multiple of the others'", requires=[_TRAINED_ENCODER]
    )
    min_lr: float = megatron_flag(0.0, allow_zero=True, requires=[_DECAY])
    lr_decay_style: str = megatron_flag(
        "constant", choices=("constant", "linear", "cosine", "inverse-square-root", "WSD")
    )
    lr_decay_iters: int | None = megatron_flag(
        None,
        requires=[_DECAY_OR_WARMUP_FRACTION],
    )
    lr_warmup_iters: int = megatron_flag(10, "by default at most a sixth of the steps", allow_zero=True)
    lr_warmup_fraction: float | None = megatron_flag(
        None, "the warm-up as a share of the steps, in place of --lr-warmup-iters", allow_zero=True, maximum=1
    )
    lr_warmup_init: float = megatron_flag(0.0, allow_zero=True, requires=[_WARMUP])
    weight_decay: float = megatron_flag(0.01, allow_zero=True)
    adam_beta1: float = megatron_flag(0.9, allow_zero=True, maximum=0.999999)
    adam_beta2: float = megatron_flag(0.999, allow_zero=True, maximum=0.999999)
    adam_eps: float = megatron_flag(1e-8)
    clip_grad: float = megatron_flag(1.0, allow_zero=True)

    @property
    def warmup_steps(self) -> float:
        """The length of the warm-up in steps, whichever flag sets it."""
        if self.lr_warmup_fraction is None:
            return self.lr_warmup_iters
        return self.lr_warmup_fraction * (self.lr_decay_iters or self.train_iters)


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """The run folder: checkpoints, validation, stopping and trackers."""

    config: tuple[Path, ...] = flag(
        (), "YAML files whose keys are flags; the command line wins", metavar="FILE"
    )
    save: Path = megatron_flag(help="the run folder; if it holds a checkpoint, the run resumes")
    load: Path | None = megatron_flag(None, "a run or an imported model to start from")
    finetune: bool = megatron_flag(
        False, "take only the weights from --load, and start at step 0", requires=[with_flag("load")]
    )
    save_interval: int = megatron_flag(10)
    async_save: bool = megatron_flag(
        False, "copy the state to host memory, and write it while training goes on"
    )
    keep_checkpoints: int = flag(
        0, "checkpoints to keep; 0 is all (without --save-interval: 2)", allow_zero=True
    )
    keep_best_checkpoint: bool = flag(
        False,
        "also keep the one with the best held-out score, as best/",
        requires=[with_flag("eval_interval")],
    )
    on_worse: str = flag(
        "stop", "what a run does when it is clearly worse than its start", choices=("stop", "continue")
    )
    exit_interval: int | None = megatron_flag(None)
    exit_duration_in_mins: int | None = megatron_flag(None)
    distributed_timeout_minutes: int = megatron_flag(60)
    eval_interval: int | None = megatron_flag(None, requires=[_HELD_OUT_ROWS])
    tensorboard_dir: Path | None = megatron_flag(None)
    wandb_project: str | None = megatron_flag(None)
    wandb_exp_name: str | None = megatron_flag(None, requires=[with_flag("wandb_project")])
    wandb_entity: str | None = megatron_flag(None, requires=[with_flag("wandb_project")])
    wandb_save_dir: Path | None = megatron_flag(None, requires=[with_flag("wandb_project")])
    gpu_memory_gb: float | None = flag(None, "plan for a GPU of this many GiB, not for what is free here")
    dry_run: bool = flag(False, "check flags, layout and data, estimate memory, load no weights")
    world_size: int | None = flag(
        None, "the number of processes to plan for", requires=[with_flag("dry_run")]
    )
