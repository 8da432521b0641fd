"""The teacher's first glance: its greedy answer to a row on its first view, taken once a run.

BlinkOPD distils a response more strongly if its answer differs from that one. A view is the text and images
that the teacher is shown. A group is one row's prompt, views and responses, and `row.problem` is its
question.
"""

from functools import partial
from pathlib import Path
from typing import NamedTuple

from megatron_opdv.config.settings import Settings
from megatron_opdv.data.prompts import PromptBuilder
from megatron_opdv.distributed.world import World
from megatron_opdv.rollout.protocol import Engine, Request, Sampling
from megatron_opdv.run.recorder import GLANCES
from megatron_opdv.scoring.answers import same_answer
from megatron_opdv.storage import read_records
from megatron_opdv.training.batches.batch import Group
from megatron_opdv.training.recording import Recording


class _Key(NamedTuple):
    """What a glance was taken at. A resume under other pixel limits gives a row another prompt."""

    row: int
    prompt_tokens: int


class FirstGlances:
    """Has the teacher answer each row when the run first meets it. Every rank makes every call.

    The answers are stored in the run folder. So a resumed run goes on with the same ones, though in other
    batches rounding could change them.

    Args:
        prompts: Decodes the teacher's tokens.
        engine: Draws with the teacher's weights.
        recording: Stores new glances. Opening it has deleted those of the steps that are taken again.
    """

    def __init__(
        self, settings: Settings, prompts: PromptBuilder, engine: Engine, world: World, recording: Recording
    ) -> None:
        self._prompts = prompts
        self._engine = engine
        self._world = world
        self._recording = recording
        self._greedy = Sampling(n=1, max_tokens=settings.max_response_length, temperature=0)
        self._texts = world.from_first_rank(partial(_read_glances, settings.save))

    def compare(self, step: int, groups: list[Group]) -> None:
        """Note in each group's `agrees_with_glance` which responses give the teacher's own greedy answer."""
        self._glance_at_new_rows(step, groups)
        for group in groups:
            glance = self._texts[_key_of(group)]
            group.agrees_with_glance = [same_answer(text, glance, group.row.problem) for text in group.texts]

    def _glance_at_new_rows(self, step: int, groups: list[Group]) -> None:
        """Have the teacher greedily answer the rows that it has not answered yet; share and store those."""
        requests = {}
        for group in groups:
            if _key_of(group) not in self._texts:
                requests[_key_of(group)] = Request(group.views[0], seed=0, row=group.row.index)
        # Also with no requests: other replicas may need this one's experts.
        rollouts = self._engine.generate(list(requests.values()), self._greedy)
        local_texts = {}
        if self._world.dims.is_replica_leader:
            for key, (response,) in zip(requests, rollouts, strict=True):
                local_texts[key] = self._prompts.decode(response.token_ids)

        new_texts: dict[_Key, str] = {}
        for replica_texts in self._world.all_gather_nonempty(local_texts):
            new_texts.update(replica_texts)
        if not new_texts:
            return
        self._texts.update(new_texts)
        records = [{**key._asdict(), "text": text} for key, text in sorted(new_texts.items())]
        self._recording.write(lambda recorder: recorder.write_glances(step, records))


def _key_of(group: Group) -> _Key:
    """Return what a group's glance is stored under: its row, and the length of the teacher's prompt."""
    return _Key(group.row.index, len(group.views[0].token_ids))


def _read_glances(run: Path) -> dict[_Key, str]:
    """Return the teacher's greedy answers (its glances) that the run folder holds."""
    texts = {}
    for path in sorted(run.glob(f"{GLANCES}/step_*.jsonl")):
        for record in read_records(path):
            texts[_Key(record["row"], record["prompt_tokens"])] = record["text"]
    return texts
