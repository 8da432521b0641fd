"""The code in an export's README.md runs, and asks the model as its training did."""

import json
import os
import re

import pytest
from PIL import Image

from megatron_opdv.config.topics import ChatOptions, ImageLimits
from megatron_opdv.data.types import View
from megatron_opdv.models.hub import load_prompt_builder
from tests.inference.conftest import PIXELS, PROMPT, SYSTEM_PROMPT, train_and_export
from tests.processes import lines, run
from tests.rollout.real_server import SERVER_ENVIRONMENT, VLLM, needs_vllm, write_model

CPU_VARIABLES = {
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_NO_USAGE_STATS": "1",
}


def snippets(export):
    """Return the card's blocks of Python."""
    return re.findall(r"^```python\n(.*?)^```", (export / "README.md").read_text(), re.DOTALL | re.MULTILINE)


def training_prompt(source, pixels, image):
    """Return the token ids that training makes of the prompt with this image file."""
    builder = load_prompt_builder(source, ImageLimits(pixels), ChatOptions(SYSTEM_PROMPT))
    return builder.build(View(f"<image>{PROMPT}", (Image.open(image).convert("RGB"),))).token_ids.tolist()


@pytest.mark.parametrize("family", ["qwen3_vl", "smolvlm"])
def test_the_transformers_code_gives_the_prompt_and_the_response_of_validation(trained, tiny_model, family):
    folder, export, images = trained(family)
    names = {"MODEL": str(export), "IMAGE": str(images[0])}
    exec(snippets(export)[0], names)
    wanted = training_prompt(tiny_model(family), PIXELS[family], images[0])
    assert names["inputs"]["input_ids"][0].tolist() == wanted
    assert names["response"] == lines(folder / "validation/step_000002.jsonl")[0]["text"]


def test_the_card_has_the_figures_and_the_limits_and_keeps_the_prompt_as_text(trained):
    export = trained("qwen3_vl").export
    card = (export / "README.md").read_text()
    assert "Held-out accuracy: 0% before, 0% after, on 3 rows" in card
    assert "at most 1024 pixels" in card
    assert '    <image>What\'s the "total"?\n    ```\n    {x} \\n $(y) 七\n' in card
    assert len(re.findall("^```", card, re.MULTILINE)) == 6
    assert str(export.parent.parent) not in card  # it may be published


@pytest.mark.slow
@needs_vllm
def test_the_vllm_code_gives_the_prompt_and_the_response_of_validation(tmp_path):
    source = write_model(tmp_path / "model", "qwen3_vl", tied=True)
    flags = "--max-pixels=4096", f"--system-prompt={SYSTEM_PROMPT}", "--max-prompt-length=256"
    folder, export, images = train_and_export(tmp_path, source, *flags)
    # As `opdv serve` does on a CPU, which would spend minutes on compiling and profiling.
    on_cpu = 'enforce_eager=True, dtype="float32", skip_mm_profiling=True'
    code = snippets(export)[1].replace("LLM(MODEL,", f"LLM(MODEL, {on_cpu},")
    result = tmp_path / "result.json"
    (tmp_path / "snippet.py").write_text(
        f"import json\nMODEL = {str(export)!r}\nIMAGE = {str(images[0])!r}\n{code}"
        f"open({str(result)!r}, 'w').write(json.dumps([output.prompt_token_ids, response]))\n"
    )
    environment = os.environ | SERVER_ENVIRONMENT | CPU_VARIABLES
    run([VLLM / "bin/python", tmp_path / "snippet.py"], env=environment, cwd=tmp_path)
    token_ids, response = json.loads(result.read_text())
    assert token_ids == training_prompt(source, 4096, images[0])
    assert response == lines(folder / "validation/step_000002.jsonl")[0]["text"]
