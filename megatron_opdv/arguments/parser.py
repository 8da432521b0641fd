"""The trainer's flags: those of Megatron's own parser that have an effect here, and ours."""

from __future__ import annotations

import argparse
import difflib
from collections.abc import Sequence
from functools import cache
from typing import Any, NoReturn

from megatron.training.arguments import add_megatron_arguments

from megatron_opdv.arguments.foreign import judge
from megatron_opdv.config import Settings, flag
from megatron_opdv.data.columns import add_column_argument
from megatron_opdv.data.prompts import add_image_arguments
from megatron_opdv.data.readers import BOX_FORMATS
from megatron_opdv.errors import UserError
from megatron_opdv.models.layout import FUSIONS
from megatron_opdv.rollout.options import add_server_arguments

# Where Megatron's help text would mislead, ours replaces it.
_MEGATRON_FLAGS = {
    "data_path": "the training rows: one file",
    "save": "the run folder; if it holds a checkpoint, the run resumes",
    "load": "a run or an imported model to start from, until --save has a checkpoint",
    "finetune": "take only the weights from --load, and start at step 0",
    "lr_warmup_fraction": "the warm-up as a share of the steps, in place of --lr-warmup-iters",
    "global_batch_size": "prompts in a step",
    "micro_batch_size": "most prompts in a pack",
    "lr": "learning rate (grpo: 1e-6)",
    "num_workers": "threads that decode images ahead of the step",
    "valid_data_path": "held-out rows with answers, scored at the start, at the end and at --eval-interval",
    "transformer_impl": "local, or transformer_engine where that is installed and there is a GPU",
    "overlap_grad_reduce": "reduce gradients during the last pack's backward pass",
    "overlap_param_gather": "gather the new weights of student and teacher in the background",
    "ddp_bucket_size": "parameters that --overlap-grad-reduce reduces at once (40,000,000)",
    "bf16": "compute in bfloat16, with float32 master weights",
} | dict.fromkeys(
    """tensor_model_parallel_size pipeline_model_parallel_size decoder_first_pipeline_num_layers
    decoder_last_pipeline_num_layers sequence_parallel use_distributed_optimizer recompute_activations
    recompute_granularity recompute_method recompute_num_layers recompute_modules seed train_iters min_lr
    lr_decay_style lr_decay_iters lr_warmup_iters lr_warmup_init weight_decay adam_beta1 adam_beta2 adam_eps
    clip_grad save_interval exit_interval exit_duration_in_mins distributed_timeout_minutes eval_interval
    tensorboard_dir wandb_project wandb_exp_name wandb_entity wandb_save_dir""".split()  # noqa: SIM905
)

_OUR_FLAGS: dict[str, tuple[str, dict[str, Any]]] = {
    "hf_model": ("a Hugging Face hub name or folder", {}),
    "method": ("opd-v, vision-opd, opsd, va-opd, grpo or sft", {}),
    "positive_view": ("zoom, repeat or original; va-opd starts from original", {}),
    "negative_view": ("mask, blur, prune or none", {}),
    "distill_top_k": ("tokens compared one by one; the rest form one tail", {"type": int}),
    "jsd_alpha": ("0 is KL(teacher, student), 1 the reverse", {"type": float}),
    "teacher_ema_rate": ("how far the teacher moves towards the student at each step", {"type": float}),
    "loss_aggregation": ("mean over responses, or over tokens", {"choices": ["response", "token"]}),
    "vision_encoder": ("one frozen encoder, or trained as in the paper", {"choices": ["shared", "trained"]}),
    "reward": ("grpo's reward", {}),
    "plugin": ("Python files that add methods, views or rewards", {"nargs": "+", "action": "extend"}),
    "box_format": ("how the rows give boxes", {"choices": list(BOX_FORMATS)}),
    "on_bad_row": ("stop, or list the row and go on", {"choices": ["error", "skip"]}),
    "teacher_max_pixels": ("--max-pixels for the teacher's views", {"type": int}),
    "max_prompt_length": ("most tokens in the student's prompt", {"type": int}),
    "max_response_length": ("most tokens in a response", {"type": int}),
    "rollouts_per_prompt": ("responses drawn for each prompt", {"type": int}),
    "replay_rollouts": ("train on saved rollouts: a file, or a run's rollouts/", {}),
    "overlap_rollouts": ("draw the next step's rollouts while this one trains", {"action": "store_true"}),
    "max_logprob_gap": ("stop when rollout_logprob_gap passes this", {"type": float}),
    "max_tokens_per_pack": ("tokens in one forward pass; a longer group goes alone", {"type": int}),
    "feature_cache_mb": ("host memory for a frozen encoder's outputs (embedded engine: 2048)", {"type": int}),
    "keep_checkpoints": ("checkpoints to keep; 0 is all (without --save-interval: 2)", {"type": int}),
    "recompute_as_needed": (
        "for each pack, recompute only as many layers as the GPU's memory needs",
        {"action": "store_true"},
    ),
    "gpu_memory_gb": ("plan for a GPU of this many GiB, not for what is free on this one", {"type": float}),
    **{
        f"no_{name}_fusion": (
            "as in Megatron: on a GPU, do without this fused kernel",
            {"action": "store_true"},
        )
        for name in FUSIONS
    },
    "dry_run": ("check flags, layout and data, estimate memory, load no weights", {"action": "store_true"}),
    "world_size": ("with --dry-run: the number of processes to plan for", {"type": int}),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")


def read_flags(argv: Sequence[str]) -> argparse.Namespace:
    """Flags that were not given are None, or False."""
    parser, megatron = _parsers()
    args, unknown = parser.parse_known_args(argv)
    mistakes, unknown = judge(unknown, megatron)
    for name in unknown:
        close = difflib.get_close_matches(name, parser._option_string_actions, n=1)
        mistakes.append(f"{name} is not a flag. " + (f"Did you mean {close[0]}?" if close else "See --help."))
    if mistakes:
        raise UserError("\n".join(mistakes))
    return args


@cache
def _parsers() -> tuple[argparse.ArgumentParser, argparse.ArgumentParser]:
    parser = _Parser(
        prog="pretrain_opdv.py",
        usage="%(prog)s --hf-model M --data-path FILE --save DIR [...]",
        allow_abbrev=False,
    )
    ours = parser.add_argument_group("OPD-V")
    for name, (text, options) in _OUR_FLAGS.items():
        ours.add_argument(flag(name), help=_with_default(name, text), **options)
    add_column_argument(ours)
    add_image_arguments(ours)
    add_server_arguments(parser)
    megatron = add_megatron_arguments(argparse.ArgumentParser(allow_abbrev=False))
    theirs = parser.add_argument_group("Megatron")
    for name, better_text in _MEGATRON_FLAGS.items():
        action = megatron._option_string_actions[flag(name)]
        action.default, action.help = None, _with_default(name, better_text or action.help or "")
        theirs._add_action(action)
    return parser, megatron


def _with_default(name: str, text: str) -> str:
    default = getattr(Settings, name, None)
    return f"{text} (default: {default})" if default else text
