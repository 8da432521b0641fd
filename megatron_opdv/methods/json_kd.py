"""Distillation for answers that are JSON: the teacher fills in each field, and the student learns the object.

It suits a model that can read each field, but does not keep to the keys that it is asked for. Distilling its
own responses would teach the student the same wrong keys.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

from megatron_opdv.config.json_template import blank_answer, parse_template
from megatron_opdv.data.check import RowCheck
from megatron_opdv.data.prompts import PromptBuilder
from megatron_opdv.errors import UserError
from megatron_opdv.methods.base import Head, register_method
from megatron_opdv.methods.vision_opd import VisionOpd

if TYPE_CHECKING:
    from megatron_opdv.loss import HeadOutput


@register_method("json-kd")
class JsonKd(VisionOpd):
    """Cross-entropy on --json-template, as a frozen teacher fills it in on the positive view."""

    uses = frozenset({"positive_view", "teacher_max_pixels", "json_template"})
    teacher_responds = True
    teacher_scores = False
    defaults: ClassVar[dict[str, Any]] = {"rollouts_per_prompt": 1, "teacher_ema_rate": 0.0}

    def row_check(self, prompts: PromptBuilder | None, teacher_prompts: PromptBuilder | None) -> RowCheck:
        """Return the check of a row. Raises UserError if this model cannot fill in the template."""
        if prompts:
            self._require_room(prompts)
        return super().row_check(prompts, teacher_prompts)

    def loss(self, head: Head) -> HeadOutput:
        """Use the cross-entropy of the response's tokens, as the teacher would choose other keys."""
        return head.policy()

    def _require_room(self, prompts: PromptBuilder) -> None:
        """Raise UserError unless a response can begin with the object, and is long enough to hold it."""
        if prompts.thinks:
            raise UserError("--method json-kd leaves a model no room to think. Use --method seq-kd.")
        template = parse_template(self.settings.json_template)
        blank = blank_answer(template)
        prompts.check_answer(blank)
        shortest = len(prompts.encode(blank)) + len(template) + 1  # a token in each value, and the end token
        if shortest > self.settings.max_response_length:
            raise UserError(
                f"--json-template takes {shortest} tokens with the shortest values. "
                f"Raise --max-response-length from {self.settings.max_response_length}."
            )
