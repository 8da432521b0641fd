"""Finds a Hugging Face model and reads its config and file list. None of the model's own code is run."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from megatron_opdv.config.settings import ChatOptions, ImageLimits
from megatron_opdv.data.prompts import PromptBuilder
from megatron_opdv.errors import UserError, first_line
from megatron_opdv.models.fingerprint import model_fingerprint

if TYPE_CHECKING:
    from megatron_opdv.models.experts.forms import Form

FAMILIES = {"idefics3": "smolvlm"} | {
    name: name for name in ("smolvlm", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
}
_ASSETS = ["*.json", "*.txt", "*.jinja", "*.model", "LICENSE*"]
_PLACEHOLDERS = ("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id")


@dataclass(frozen=True)
class HfModel:
    name: str  # as the user gave it
    folder: Path
    config: Any  # transformers' own

    @property
    def family(self) -> str:
        return FAMILIES[self.config.model_type]

    @property
    def vocab_size(self) -> int:
        return self.config.text_config.vocab_size

    @property
    def tied(self) -> bool:
        return bool(self.config.tie_word_embeddings)

    @cached_property
    def end_ids(self) -> tuple[int, ...]:
        """The tokens that end a response; the first is the chat template's own."""
        from transformers import AutoTokenizer

        path = self.folder / "generation_config.json"
        tokenizer = AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)
        generation = _read_json(path) if path.exists() else {}
        ends = [tokenizer.eos_token_id, generation.get("eos_token_id")]
        if self.family != "smolvlm":  # SmolVLM's text config has the end token of its base language model
            ends.append(getattr(self.config.text_config, "eos_token_id", None))
        ids = (i for end in ends for i in (end if isinstance(end, list) else [end]))
        return tuple(dict.fromkeys(i for i in ids if i is not None))

    @property
    def banned_ids(self) -> tuple[int, ...]:
        """Image placeholders, which a sampler must never draw."""
        return tuple(i for name in _PLACEHOLDERS if (i := getattr(self.config, name, None)) is not None)

    @cached_property
    def tensor_files(self) -> dict[str, Path]:
        """The safetensors file that holds each tensor. Downloads them where the model has a hub name."""
        from safetensors import SafetensorError, safe_open

        index = self.folder / "model.safetensors.index.json"
        names = {"model.safetensors"}
        if index.exists():
            names = set(_read_json(index).get("weight_map", {}).values())
        if not Path(self.name).is_dir() and not all((self.folder / name).exists() for name in names):
            _download(self.name, sorted(names), revision=self.folder.name)  # the commit that gave the config
        found: dict[str, Path] = {}
        for path in (self.folder / Path(name).name for name in sorted(names)):
            try:
                with safe_open(path, "pt") as file:
                    found |= dict.fromkeys(file.keys(), path)
            except (OSError, SafetensorError) as error:
                raise UserError(
                    f"--hf-model: cannot read {path} ({error}). Weights must be whole safetensors files; "
                    "download the model again, or save it with transformers."
                ) from None
        return found

    @contextmanager
    def reading(self) -> Iterator[Callable[[str], Any]]:
        """Gives a tensor's lazy slice by its name. The pages that are read stay mapped until the end."""
        from safetensors import safe_open

        with ExitStack() as stack:
            opened = cache(lambda path: stack.enter_context(safe_open(path, "pt")))
            yield lambda name: opened(self.tensor_files[name]).get_slice(name)

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        with self.reading() as tensor:
            return {name: tuple(tensor(name).get_shape()) for name in self.tensor_files}

    @cached_property
    def expert_form(self) -> "Form":
        from megatron_opdv.models.experts.forms import form_of

        return form_of(self.shapes, self.config.text_config.hidden_size)

    @cached_property
    def fingerprint(self) -> str:
        """Tells models apart. It reads all the weights."""
        return model_fingerprint(self)


def find_model(name: str | Path) -> HfModel:
    """Resolve a folder or a hub name, and refuse an architecture that we cannot train."""
    name = str(name)
    folder = Path(name) if Path(name).is_dir() else _download(name, _ASSETS, tqdm_class=_NoBar)
    if not (folder / "config.json").is_file():
        raise UserError(f"--hf-model: {folder} has no config.json. Name a Hugging Face model's folder.")
    kind = _read_json(folder / "config.json").get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise UserError(
            f"--hf-model: {name} has the architecture {kind!r}, which is not supported. "
            "Use a SmolVLM, Qwen3-VL or Qwen3.5 model."
        )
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
    """Return the prompt builder of the model in `folder`."""
    return PromptBuilder(folder, limits, chat)


class _NoBar(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"disable": True})


def _download(name: str, patterns: list[str], **options: Any) -> Path:
    if name.startswith((".", "/", "~")) or name.count("/") != 1 or Path(name).exists():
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


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"--hf-model: cannot read {path} ({error}). Download the model again.") from None
    if not isinstance(content, dict):
        raise UserError(f"--hf-model: {path} holds no JSON object. Download the model again.")
    return content
