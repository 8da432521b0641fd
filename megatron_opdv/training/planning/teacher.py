"""--teacher-hf-model: finds the frozen teacher, and checks that it can score the student's tokens."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from megatron_opdv.config.settings import Settings
from megatron_opdv.data.prompts import PromptBuilder
from megatron_opdv.errors import UserError
from megatron_opdv.models.families.base import Family
from megatron_opdv.models.families.registry import family_of
from megatron_opdv.models.hub import HfModel, find_model, load_prompt_builder
from megatron_opdv.models.weights import check_tensors


class TeacherModel(NamedTuple):
    source: HfModel
    family: Family
    prompts: PromptBuilder

    def check_tensors(self) -> None:
        with _naming_its_flag():
            check_tensors(self.family, self.source)


def find_teacher(settings: Settings, student: HfModel) -> TeacherModel | None:
    if not settings.teacher_hf_model:
        return None
    with _naming_its_flag():
        source = find_model(settings.teacher_hf_model)
        prompts = load_prompt_builder(source.folder, settings.teacher_image_limits, settings.chat)
        teacher = TeacherModel(source, family_of(source.config), prompts)
    ours, theirs = load_prompt_builder(student.folder).tokenizer.get_vocab(), prompts.tokenizer.get_vocab()
    if differing := sorted(ours.items() ^ theirs.items(), key=lambda each: each[1]):
        cause = f"its tokenizer differs from the student's, first at token {differing[0][1]}"
    elif source.vocab_size != student.vocab_size:
        cause = f"its head has {source.vocab_size:,} rows, and the student's {student.vocab_size:,}"
    else:
        return teacher
    raise UserError(
        f"--teacher-hf-model: {cause}. Choose a model of the student's family, with its vocabulary."
    )


@contextmanager
def _naming_its_flag() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"--teacher-hf-model: {str(error).removeprefix('--hf-model: ')}") from None
