"""The other methods on top of the plain implementation, written from their definitions."""

import math

import numpy as np
import torch
from PIL import Image

from megatron_opdv.data.views import HINT
from megatron_opdv.scoring.answers import is_correct
from megatron_opdv.verify.plain import PlainTrainer


class VisionOpd(PlainTrainer):
    """Distils every token from the teacher that sees the crop."""

    def teacher_prompt(self, row):
        return self.inputs(row["problem"], self.images(row["teacher_images"]), self.teacher_processor)

    def token_losses(self, row, group):
        student_prompt = self.inputs(row["problem"], self.images(row["images"]))
        teacher_prompt = self.teacher_prompt(row)
        for ids in group:
            student = self.logits(self.student, student_prompt, ids)
            teacher = self.logits(self.teacher, teacher_prompt, ids)
            yield self.divergence(student.log_softmax(-1), teacher.log_softmax(-1))


class SeqKd(VisionOpd):
    """Forward KL from a teacher that never moves, at a temperature of 0.5."""

    alpha = 0
    ema_rate = 0

    def divergence(self, student, teacher):
        return super().divergence(student, (teacher / 0.5).log_softmax(-1))


class Opsd(VisionOpd):
    """The teacher sees the student's image, and is told the answer."""

    def teacher_prompt(self, row):
        problem = row["problem"] + HINT.format(row["answer"])
        return self.inputs(problem, self.images(row["images"]), self.teacher_processor)


class VaOpd(PlainTrainer):
    """Weights responses and tokens by how much likelier the sharp image makes them than a pixelated one.

    It uses --positive-view zoom: on the student's own image, the first gradient would be zero.
    """

    alpha = 1

    def token_losses(self, row, group):
        crops = self.images(row["teacher_images"])
        student_prompt = self.inputs(row["problem"], self.images(row["images"]))
        sharp_prompt = self.inputs(row["problem"], crops, self.teacher_processor)
        coarse_prompt = self.inputs(row["problem"], list(map(pixelated, crops)), self.teacher_processor)
        teachers = []
        gains = []
        for ids in group:
            sharp = self.logits(self.teacher, sharp_prompt, ids).log_softmax(-1)
            coarse = self.logits(self.teacher, coarse_prompt, ids).log_softmax(-1)
            teachers.append(sharp)
            gains.append((sharp - coarse)[range(len(ids)), ids].numpy())
        means = np.array([gain.mean() for gain in gains], dtype=np.float64)
        shares = np.exp((means - means.mean()) / (means.std() or 1))
        shares /= shares.sum()

        for ids, teacher, gain, share in zip(group, teachers, gains, shares, strict=True):
            kl = self.divergence(self.logits(self.student, student_prompt, ids).log_softmax(-1), teacher)
            # The fifth of the tokens that gain most counts as much as all the others.
            order = np.argsort(-gain, kind="stable").tolist()
            top = math.ceil(len(ids) / 5)
            halves = [kl[part].mean() for part in (order[:top], order[top:]) if part]
            # The caller divides by the length and by the responses; this method's shares already sum to 1.
            yield sum(halves) / len(halves) * share * len(group) * len(ids)


def pixelated(image):
    """The image at a tenth of its width and height, enlarged again."""
    small = image.resize((round(image.width / 10), round(image.height / 10)), Image.BILINEAR)
    return small.resize(image.size, Image.NEAREST)


class Grpo(PlainTrainer):
    """PPO's clipped loss, with each response's reward less the group's mean as its advantage."""

    def token_losses(self, row, group):
        prompt = self.inputs(row["problem"], self.images(row["images"]))
        texts = [self.processor.tokenizer.decode(ids, skip_special_tokens=True) for ids in group]
        rewards = [float(is_correct(text, row["answer"], row["problem"])) for text in texts]
        for ids, reward in zip(group, rewards, strict=True):
            logprobs = self.logits(self.student, prompt, ids).log_softmax(-1)[range(len(ids)), ids]
            ratio = (logprobs - logprobs.detach()).exp()
            advantage = reward - np.mean(rewards)
            yield -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.28) * advantage)


class Sft(PlainTrainer):
    """Cross-entropy of the given responses."""

    def token_losses(self, row, group):
        prompt = self.inputs(row["problem"], self.images(row["images"]))
        for ids in group:
            logits = self.logits(self.student, prompt, ids)
            yield torch.nn.functional.cross_entropy(logits, torch.tensor(ids), reduction="none")


PLAIN = {
    "opd-v": PlainTrainer,
    "vision-opd": VisionOpd,
    "seq-kd": SeqKd,
    "opsd": Opsd,
    "va-opd": VaOpd,
    "grpo": Grpo,
    "sft": Sft,
}
