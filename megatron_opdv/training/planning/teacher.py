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
    """A frozen teacher, before its weights are loaded.

    Attributes:
        source: Its Hugging Face folder.
        family: Its architecture.
        prompts: Builds its prompts, with its own processor and pixel limits.
    """

    source: HfModel
    family: Family
    prompts: PromptBuilder

    def check_tensors(self) -> None:
        """Raise a UserError unless its files have every tensor that its architecture needs."""
        with _naming_the_teacher_flag():
            check_tensors(self.family, self.source)


def find_teacher(settings: Settings, student: HfModel) -> TeacherModel | None:
    """Return the model of --teacher-hf-model, or None without that flag.

    Raises:
        UserError: If it is missing or unsupported, or its vocabulary is not the student's.
    """
    if not settings.teacher_hf_model:
        return None
    with _naming_the_teacher_flag():
        source = find_model(settings.teacher_hf_model)
        prompts = load_prompt_builder(source.folder, settings.teacher_image_limits, settings.chat)
        teacher = TeacherModel(source, family_of(source.config), prompts)
    difference = _vocabulary_difference(teacher, student)
    if difference:
        raise UserError(
            f"--teacher-hf-model: {difference}. Choose a model of the student's family, with its vocabulary."
        )
    return teacher


def _vocabulary_difference(teacher: TeacherModel, student: HfModel) -> str | None:
    """Say how the teacher's tokenizer or head differs from the student's, if it does."""
    student_tokens = load_prompt_builder(student.folder).tokenizer.get_vocab()
    teacher_tokens = teacher.prompts.tokenizer.get_vocab()
    differing = student_tokens.items() ^ teacher_tokens.items()
    if differing:
        first_id = min(token_id for _, token_id in differing)
        return f"its tokenizer differs from the student's, first at token {first_id}"
    if teacher.source.vocab_size != student.vocab_size:
        return f"its head has {teacher.source.vocab_size:,} rows, and the student's {student.vocab_size:,}"
    return None


@contextmanager
def _naming_the_teacher_flag() -> Iterator[None]:
    """Make the block's UserError name --teacher-hf-model, and not the student's flag."""
    try:
        yield
    except UserError as error:
        reason = str(error).removeprefix("--hf-model: ")
        raise UserError(f"--teacher-hf-model: {reason}") from None
