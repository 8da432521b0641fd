"""Finds a Hugging Face model and reads its config and file list. None of the model's own code is run."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from megatron_opdv.config.topics import ChatOptions, ImageLimits
from megatron_opdv.data.prompts import PromptBuilder
from megatron_opdv.errors import UserError, first_line
from megatron_opdv.models.families.registry import FAMILIES, family_class, supported_titles
from megatron_opdv.models.fingerprint import model_fingerprint

if TYPE_CHECKING:
    from megatron_opdv.models.experts.forms import Form

_ASSETS = ["*.json", "*.txt", "*.jinja", "*.model", "LICENSE*"]  # all that we need of a model but its weights


@dataclass(frozen=True)
class HfModel:
    """A Hugging Face model of a supported family. Its weights are downloaded when they are first needed."""

    name: str  # as the user gave it: a folder, or a name on the hub
    folder: Path
    config: Any  # transformers' own

    @property
    def family(self) -> str:
        """The name of the model's family, such as "qwen3_vl"."""
        return family_class(self.config.model_type).name

    @property
    def vocab_size(self) -> int:
        """The rows of the embedding, which may be more than the tokenizer has tokens."""
        return self.config.text_config.vocab_size

    @property
    def tied(self) -> bool:
        """Whether the head shares the embedding's weight."""
        return bool(self.config.tie_word_embeddings)

    @property
    def has_recurrent_layers(self) -> bool:
        """Whether transformers and vLLM give some of its layers a recurrent state."""
        layer_types = getattr(self.config.text_config, "layer_types", None) or ()
        return "linear_attention" in layer_types

    @cached_property
    def end_ids(self) -> tuple[int, ...]:
        """The tokens that end a response; the first is the chat template's own.

        They are gathered, without repeats, from the family's end-of-turn token, the tokenizer,
        generation_config.json and the model's config.
        """
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)
        generation_path = self.folder / "generation_config.json"
        generation_config = _read_json(generation_path) if generation_path.exists() else {}
        family = family_class(self.config.model_type)
        declared = [
            tokenizer.get_vocab().get(family.turn_end_token) if family.turn_end_token else None,
            tokenizer.eos_token_id,
            generation_config.get("eos_token_id"),
            family.config_end_ids(self.config),
        ]
        ids: list[int | None] = []
        for id_or_ids in declared:
            ids += id_or_ids if isinstance(id_or_ids, list) else [id_or_ids]
        return tuple(token for token in dict.fromkeys(ids) if token is not None)

    @property
    def banned_ids(self) -> tuple[int, ...]:
        """The ids of the image placeholders, which a sampler must never draw."""
        settings = family_class(self.config.model_type).placeholder_settings
        ids = [getattr(self.config, setting, None) for setting in settings]
        return tuple(token for token in ids if token is not None)

    @cached_property
    def tensor_files(self) -> dict[str, Path]:
        """Each tensor's file, by the name that it has there. Downloads them if the model has a hub name."""
        index_path = self.folder / "model.safetensors.index.json"
        file_names = ["model.safetensors"]
        if index_path.exists():
            weight_map = _read_json(index_path).get("weight_map", {})
            file_names = sorted(set(weight_map.values()))

        is_on_hub = not Path(self.name).is_dir()
        if is_on_hub and not all((self.folder / name).exists() for name in file_names):
            _download(self.name, file_names, revision=self.folder.name)  # the commit that gave the config

        files: dict[str, Path] = {}
        for file_name in file_names:
            path = self.folder / Path(file_name).name
            files |= dict.fromkeys(_tensor_names(path), path)
        return files

    @cached_property
    def stored_names(self) -> dict[str, str]:
        """From each tensor's name in transformers' model to its name in the files, which may be older."""
        family = family_class(self.config.model_type)
        return {family.parameter_name(stored_name): stored_name for stored_name in self.tensor_files}

    @contextmanager
    def reading(self) -> Iterator[Callable[[str], Any]]:
        """Yield a function from a tensor's name in transformers' model to its lazy safetensors slice.

        The pages that are read stay mapped until the `with` block ends.
        """
        from safetensors import safe_open

        with ExitStack() as stack:

            @cache
            def open_file(path: Path) -> Any:
                return stack.enter_context(safe_open(path, "pt"))

            def open_slice(name: str) -> Any:
                stored_name = self.stored_names[name]
                return open_file(self.tensor_files[stored_name]).get_slice(stored_name)

            yield open_slice

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each tensor in the files, by its name in transformers' model."""
        with self.reading() as open_slice:
            return {name: tuple(open_slice(name).get_shape()) for name in self.stored_names}

    @cached_property
    def expert_form(self) -> "Form":
        """The form in which the files hold the experts. It means nothing for a dense model."""
        from megatron_opdv.models.experts.forms import form_of

        return form_of(self.shapes, self.config.text_config.hidden_size)

    @cached_property
    def fingerprint(self) -> str:
        """A hash that tells models apart. It reads all the weights."""
        return model_fingerprint(self)


def find_model(name: str | Path) -> HfModel:
    """Return the model in a folder, or with a name on the hub. Its weights are not downloaded yet.

    Raises:
        UserError: If there is no such model, or we cannot train its architecture.
    """
    name = str(name)
    folder = Path(name)
    if not folder.is_dir():
        folder = _download(name, _ASSETS, tqdm_class=_NoProgressBar)
    _supported_model_type(folder, name)
    from transformers import AutoConfig

    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # Its validation raises many types.
        raise UserError(f"--hf-model: transformers refuses {folder / 'config.json'}: {error}") from None
    if getattr(config, "quantization_config", None):
        raise UserError(f"--hf-model: {name} is quantized. Use the model's bf16 weights.")
    return HfModel(name, folder, config)


def load_prompt_builder(
    folder: Path, limits: ImageLimits | None = None, chat: ChatOptions | None = None
) -> PromptBuilder:
    """Return the prompt builder of the model in `folder`, with its family's image sizing.

    Args:
        folder: Holds the model's config, processor and tokenizer. It needs no weights.
        limits: Overrides of the processor's own limits.
        chat: The system prompt, and whether the model thinks.
    """
    model_type = _supported_model_type(Path(folder), str(folder))
    return PromptBuilder(folder, family_class(model_type).image_sizing, limits, chat)


def _supported_model_type(folder: Path, name: str) -> str:
    """Return the `model_type` in a folder's config, or raise a UserError about the model `name`."""
    if not (folder / "config.json").is_file():
        raise UserError(f"--hf-model: {folder} has no config.json. Name a Hugging Face model's folder.")
    model_type = _read_json(folder / "config.json").get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise UserError(
            f"--hf-model: {name} has the architecture {model_type!r}, which is not supported. "
            f"Use a {supported_titles()} model."
        )
    return model_type


class _NoProgressBar(tqdm):
    """A progress bar that shows nothing, for the download of a model's small files."""

    def __init__(self, *args: Any, **options: Any) -> None:
        options["disable"] = True
        super().__init__(*args, **options)


def _download(name: str, patterns: list[str], **options: Any) -> Path:
    """Download the files of the hub's model `name` that match `patterns`, and return their folder.

    It raises UserError if `name` looks like a path or is not owner/model, or if the hub does not give the
    files.
    """
    looks_like_path = name.startswith((".", "/", "~")) or Path(name).exists()
    if looks_like_path or name.count("/") != 1:
        raise UserError(
            f"--hf-model: {name} is not a folder. Give a model's folder, or a hub name as owner/model."
        )
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=patterns, **options))
    except Exception as error:  # The hub client raises its own, httpx's and the system's.
        raise UserError(
            f"--hf-model: {name} is not a folder, and the hub did not give it ({first_line(error)}). "
            "Check the name, log in with `hf auth login` if it is private, or download it to a folder."
        ) from None


def _tensor_names(path: Path) -> list[str]:
    """Return the names of the tensors in a safetensors file, or raise a UserError if it is damaged."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "pt") as file:
            return list(file.keys())
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"--hf-model: cannot read {path} ({error}). Weights must be whole safetensors files; "
            "download the model again, or save it with transformers."
        ) from None


def _read_json(path: Path) -> dict[str, Any]:
    """Return the JSON object in one of a model's files, or raise a UserError if it is damaged."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"--hf-model: cannot read {path} ({error}). Download the model again.") from None
    if not isinstance(content, dict):
        raise UserError(f"--hf-model: {path} holds no JSON object. Download the model again.")
    return content
