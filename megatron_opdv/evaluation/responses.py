"""Collects one model's responses for `opdv eval`: their folder, and the engine that gives them.

The engine is the "embedded" one, which generates in this process, or else a client of vLLM servers. A journal
is the file of the responses to one question set. The "identity" is every setting and hash that a response
depends on. A "run" is the folder of a training run.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from megatron_opdv.checkpoint.folders import Checkpoint, require_latest
from megatron_opdv.config.servers import ServerOptions
from megatron_opdv.data.types import Prompt
from megatron_opdv.evaluation import loading
from megatron_opdv.evaluation.answering import EMBEDDED_BATCH_SIZE, Answerer, longest_prompt_in
from megatron_opdv.evaluation.options import EvalOptions
from megatron_opdv.evaluation.output import Journal, open_journal, write_json
from megatron_opdv.evaluation.questions import QuestionSet, digest, file_name
from megatron_opdv.migrations.evaluation import find_earlier_responses
from megatron_opdv.models.hub import HfModel, find_model, load_prompt_builder
from megatron_opdv.rollout.protocol import Engine
from megatron_opdv.storage import EVALUATION, Record


class Responder:
    """Has one model answer question sets, and keeps its responses in a folder under --output.

    The folder's name hashes all that decides a response, so no response is reused under other settings.
    The engine starts only once a response is missing, and `close` stops it.

    Attributes:
        folder: Holds settings.json, and a journal for each set.
    """

    def __init__(
        self,
        name: str,
        model: HfModel,
        sets: Sequence[QuestionSet],
        options: EvalOptions,
        adapters: Checkpoint | None = None,
    ) -> None:
        """Choose the folder, and write its settings.json.

        Args:
            name: The model's value of --hf-model.
            model: That model, opened.
            sets: All sets that it will be asked.
            options: The command's options.
            adapters: Under --load-in-4bit, a run's checkpoint, whose adapters go on `model`.
        """
        self._name = name
        self._model = model
        self._adapters = adapters
        self._sets = sets
        self._options = options
        self._engine: Engine | None = None
        self._limits, self._chat = options.prompt_options(name)
        self._builder = load_prompt_builder(model.folder, self._limits, self._chat)

        servers = options.servers
        batch_size = servers.concurrency * len(servers.urls) if servers else EMBEDDED_BATCH_SIZE
        identity = self._identity()
        self.folder = self._folder_of(identity)
        # An earlier release hashed other keys, so its responses to this command lie under another name. If it
        # answered one row at a time, so does this command, as batching can change a response.
        if not self.folder.exists():
            earlier = find_earlier_responses(name, identity, self._folder_of, self._weight_files)
            if earlier:
                self.folder = earlier.folder
                identity = earlier.identity
            if earlier and not earlier.batched:
                batch_size = 1
                note = f"{name}: goes on one row at a time, as it began; a new --output is faster"
                print(note, file=sys.stderr)
        write_json(self.folder / "settings.json", EVALUATION.stamp({"model": name, **identity}))
        precision = ", from 4-bit weights" if options.load_in_4bit else ""
        print(f"{name}: responses in {self.folder}{precision}", file=sys.stderr)
        thinking_notice = self._builder.thinking_notice(options.max_response_length)
        if thinking_notice:
            print(f"{name}: {thinking_notice}", file=sys.stderr)

        self._answerer = Answerer(
            builder=self._builder,
            get_engine=self._get_engine,
            max_response_length=options.max_response_length,
            max_prompt_length=loading.max_prompt_length(model, options.max_response_length),
            batch_size=batch_size,
            keep_pixels=not servers,
            skip=options.skip,
        )

    @contextmanager
    def answer(self, question_set: QuestionSet) -> Iterator[Journal]:
        """Answer the questions that have no stored response, and give the set's journal, still locked."""
        path = self.folder / f"{question_set.name}-{question_set.fingerprint[:8]}.jsonl"
        with open_journal(path, response=str, truncated=bool) as journal:
            self._answerer.answer_all(question_set, journal)
            yield journal

    def close(self) -> None:
        """Stop the engine, if it was started, and free its weights."""
        if self._engine is not None:
            self._engine.close()
            self._engine = None

    def _identity(self) -> Record:
        """Return every setting and hash that a response depends on, as settings.json stores them."""
        processor = self._builder.processor
        chat = {key: value for key, value in asdict(self._chat).items() if value}
        identity = {
            "weights": self._model.fingerprint,
            "processor": digest([str(processor.chat_template), processor.image_processor.to_json_string()]),
            "engine": _engine_name(self._options.servers),
            "max_response_length": self._options.max_response_length,
            **asdict(self._limits),
            **chat,
        }
        if self._options.load_in_4bit:
            identity["load_in_4bit"] = True
        if self._adapters:
            whose = self._options.weights or "student"
            identity["adapters"] = digest([whose, self._adapters.lora, self._adapters.files])
        return identity

    def _folder_of(self, identity: Record) -> Path:
        """Return the folder for responses under these settings: the model's name, and a hash of them."""
        model_name = file_name(Path(self._name).resolve().name)
        return self._options.output / f"{model_name}-{digest([identity])[:8]}"

    def _weight_files(self) -> list[Path]:
        """Return the files that hold the model's weights: for a run, its checkpoint's."""
        if self._name in self._options.runs:
            return list(require_latest(Path(self._name)).path.iterdir())
        return list(self._model.tensor_files.values())

    def _get_engine(self, prompt: Prompt) -> Engine:
        """Return the engine, and start it at the first call. Servers are then checked with `prompt`."""
        if self._engine is None:
            self._engine = self._start_engine(prompt)
        return self._engine

    def _start_engine(self, prompt: Prompt) -> Engine:
        """Connect to the vLLM servers and check them with `prompt`, or else load the embedded engine."""
        options = self._options
        if options.servers:
            return self._connect(options.servers, prompt)
        if options.load_in_4bit:
            return loading.four_bit_engine(self._model, self._adapters, options.output, options.weights)
        return loading.embedded_engine(self._model)

    def _connect(self, servers: ServerOptions, prompt: Prompt) -> Engine:
        """Check the vLLM servers with `prompt`, and return their client.

        If any --hf-model is a run folder, this model's weights are uploaded ("pushed") to the servers first.
        """
        from megatron_opdv.rollout.vllm.engine import VllmEngine

        # Check the servers' length limit now, not hours later at the first large image.
        prompt_length = longest_prompt_in(self._sets, self._builder, self._answerer.max_prompt_length)
        sequence_length = prompt_length + self._options.max_response_length

        # The servers hold a run's base model, or the last upload. So with a run, every model is uploaded.
        push = bool(self._options.runs) and servers.push != "off"
        if push:
            base_name = loading.run_settings(self._name).get("hf_model", self._model.name)
            # The servers are checked against the base model, which they were started with.
            engine = VllmEngine(servers, find_model(base_name), self._builder, push_dir=self._options.output)
        else:
            engine = VllmEngine(servers, self._model, self._builder)
        engine.check(prompt, sequence_length)
        if push:
            engine.update_weights(_read_tensors(self._model), version=0)
        return engine


def _engine_name(servers: ServerOptions | None) -> str:
    """Return how settings.json names the engine. It is part of the folder's hash."""
    if not servers:
        _, dtype = loading.device_and_dtype()
        return f"embedded in batches, {dtype}"
    if servers.push == "off":
        # The servers' weights are unknown. The time makes the name new, so nothing resumes.
        return f"vllm as it was at {datetime.now(UTC).isoformat()}"
    return "vllm"


def _read_tensors(model: HfModel) -> Iterator[tuple[str, Any]]:
    """Yield each of the model's tensors with its name, reading one at a time."""
    from safetensors import safe_open

    for name, path in model.tensor_files.items():
        with safe_open(path, "pt") as file:
            yield name, file.get_tensor(name)
