"""A method, a view and a reward of your own. Use them with, for instance:

--plugin examples/plugin.py --method hard-trust --negative-view grey
--plugin examples/plugin.py --method grpo --reward brevity
"""

import random
from dataclasses import replace

from torch import Tensor

from megatron_opdv.methods import (
    OpdV,
    Row,
    Scores,
    View,
    register_method,
    register_negative_view,
    register_reward,
)


@register_method("hard-trust")
class HardTrust(OpdV):
    """OPD-V's trust region, with the same weight on every token in it."""

    def token_weights(self, scores: Scores) -> list[Tensor]:
        return [(margin > 0).float() for margin in scores.margins]


@register_negative_view("grey")
def grey(positive: View, rng: random.Random) -> View:
    return replace(positive, images=tuple(image.convert("L").convert("RGB") for image in positive.images))


@register_reward("brevity")
def brevity(text: str, row: Row) -> float:
    return 1 / (1 + len(text))
