"""A run folder's config.json, a run's identity, and validations that have no basis.json.

The "identity" is what a resume must not change: the flags declared `fixed`, and hashes of the model and the
data. A validation is a file of the held-out rows' responses at one step, and basis.json says which rows and
which scoring rule the validations belong to.
"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from megatron_opdv.config.flags import flags_of
from megatron_opdv.config.settings import Settings
from megatron_opdv.errors import UserError
from megatron_opdv.storage import RUN_FOLDER, Record, read_records

# The keys that a run's identity has gained, with what held for the runs that lack them.
_ADDED_IDENTITY_KEYS = {
    "positive_view": "zoom",  # the default before `auto`
    "student_view": "original",  # see `require_resumable`
    "teacher_hf_model": "",
    "real_chats": False,  # see migrations/rows.py
    "split_by_content": False,  # see migrations/split.py
    "opdv_split": "",
    "images_scaled_to": None,
}


def read_run_config(folder: Path) -> Record:
    """Return a run folder's config.json in today's format, or an empty record if the folder has none.

    Raises:
        UserError: If the file is unreadable, is not ours, or is of a later release.
    """
    path = folder / "config.json"
    if not path.exists():
        return {}
    config = RUN_FOLDER.read(path)
    config.setdefault("spared_steps", [])
    if "identity" in config:
        config["identity"] = upgrade_identity(config["identity"])
    return config


def upgrade_identity(identity: Record) -> Record:
    """Return a run's identity with the keys that were added since it was stored.

    A `fixed` flag that the identity lacks had its default, so a new flag needs no migration of its own.
    The chat template's hash is left to `with_chat_template`, because it takes seconds to compute.
    """
    if "data_path" not in identity:  # an imported model has no identity but its weights'
        return identity
    defaults = {}
    for name, flag in flags_of(Settings).items():
        if flag.fixed:
            defaults[name] = sorted(flag.default) if isinstance(flag.default, tuple) else flag.default
    return defaults | _ADDED_IDENTITY_KEYS | identity


def require_resumable(identity: Record, run: Path) -> None:
    """Raise UserError if a stored run trained in a way that is gone, so that a resume would differ."""
    if identity.get("student_view") == "degrade":
        raise UserError(
            f"{run} trained with --student-view degrade, which is gone because it lowered accuracy. It still "
            f"exports. To go on from its checkpoint on clean images, pass --load {run} and another --save."
        )


def with_chat_template(identity: Record, model_copy: Path) -> Record:
    """Return a run's identity with the hash of its chat template, which the first release did not store.

    Args:
        identity: The stored identity.
        model_copy: The run's `model/` folder, which has the template. If that cannot be read, the identity
            stays without the hash.
    """
    if "chat_template" in identity or "data_path" not in identity:
        return identity
    from megatron_opdv.models.hub import load_prompt_builder

    with suppress(UserError):
        return identity | {"chat_template": load_prompt_builder(model_copy).fingerprint}
    return identity


def validations_match(
    paths: Sequence[Path], answers: Sequence[tuple[int, str | None]], rows_modified: float
) -> bool:
    """Return whether validations that were stored without a basis.json are of these held-out rows.

    With no fingerprint to go by, this compares the files' times, and the rows' indices and answers.

    Args:
        paths: The validation files.
        answers: The index and the answer of each held-out row, in order.
        rows_modified: When the file of the held-out rows last changed, as a Unix time.
    """
    if rows_modified > min(path.stat().st_mtime for path in paths):
        return False
    for path in paths:
        stored = [(record["row"], record.get("answer")) for record in read_records(path)]
        if stored != list(answers):
            return False
    return True
