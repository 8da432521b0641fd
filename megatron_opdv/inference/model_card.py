"""The README.md of an exported model: how it was trained, what it scored, and how to ask it.

A `Usage` is how the run asked its model: the question, the system prompt, and whether images had a red box
drawn on them.
"""

import json
import re
from pathlib import Path

from megatron_opdv.checkpoint.folders import Checkpoint
from megatron_opdv.config.topics import ImageLimits
from megatron_opdv.data.prompts import Message, PromptBuilder
from megatron_opdv.data.types import IMAGE_MARK, Turn, View
from megatron_opdv.errors import UserError
from megatron_opdv.evaluation.before_after import BeforeAfter, compare_run
from megatron_opdv.inference.usage import Usage
from megatron_opdv.migrations.run_folder import read_run_config

FILE = "README.md"
SIGNATURE = "<!-- Written by opdv export. -->"  # tells our card from a user's own README.md

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_STAND_IN_PROMPT = f"{IMAGE_MARK}\nYour question"

_CARD = """\
---
{metadata}
---
{signature}

# {base}, post-trained

Trained with Megatron-OPDV: {step} steps of `{method}`. The base model's licence applies.

## Results

{results}

## Prompt

{prompt}

## Images

{images}

## Use

```bash
opdv predict --hf-model MODEL IMAGE{prompt_flag}
```

In the code below, `MODEL` is this folder and `IMAGE` is an image file. With transformers:

```python
from PIL import Image, ImageOps
from transformers import AutoModelForImageTextToText, AutoProcessor

processor = AutoProcessor.from_pretrained(MODEL)
model = AutoModelForImageTextToText.from_pretrained(MODEL)
image = ImageOps.exif_transpose(Image.open(IMAGE)).convert("RGB")
messages = {transformers_messages}
inputs = processor.apply_chat_template(
    messages,
    add_generation_prompt=True,
    tokenize=True,
    return_dict=True,
    return_tensors="pt",{thinking_argument}
)
output = model.generate(**inputs.to(model.device), max_new_tokens={max_tokens}, do_sample=False)
response = processor.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
print(response)
```

With vLLM:

{vllm}
"""

_VLLM = """\
```python
from PIL import Image, ImageOps
from vllm import LLM, SamplingParams

llm = LLM(MODEL, max_model_len={max_length}, limit_mm_per_prompt={{"image": 1, "video": 0}})
image = ImageOps.exif_transpose(Image.open(IMAGE)).convert("RGB")
messages = {messages}
(output,) = llm.chat(
    messages,
    SamplingParams(temperature=0, max_tokens={max_tokens}),
    chat_template_content_format="openai",{thinking_argument}
)
response = output.outputs[0].text
print(response)
```"""


def model_card(
    checkpoint: Checkpoint, usage: Usage, prompts: PromptBuilder, context: int, *, as_validated: bool
) -> str:
    """Return the text of an exported model's README.md.

    Args:
        checkpoint: What is exported.
        usage: How its run asked the model.
        prompts: The model's prompt builder, under the export's pixel limits.
        context: The most tokens that the model takes.
        as_validated: Whether the export has the weights and the limits that the run scored.
    """
    run = checkpoint.path.parent
    settings = read_run_config(run)["settings"]
    scores = compare_run(run, checkpoint.step) if as_validated else BeforeAfter()
    max_length = min(context, settings["max_prompt_length"] + usage.max_response_length)
    thinking_argument = ""
    if "enable_thinking" in prompts.template_kwargs:
        thinking_argument = f"\n    enable_thinking={usage.enable_thinking},"
    return _CARD.format(
        metadata=_metadata(settings["hf_model"]),
        signature=SIGNATURE,
        base=_plain_name(Path(settings["hf_model"]).name),
        step=checkpoint.step,
        method=_plain_name(settings["method"]),
        results=_results(scores, checkpoint.trained_in_4bit),
        prompt=_prompt(usage),
        images=_images(usage, prompts.sizing.limits),
        prompt_flag="" if usage.prompt_is_shared else " --prompt TEXT",
        transformers_messages=_messages_code(usage, prompts, '{"type": "image", "image": image}'),
        thinking_argument=thinking_argument,
        max_tokens=usage.max_response_length,
        vllm=_vllm(usage, prompts, max_length),
    )


def _vllm(usage: Usage, prompts: PromptBuilder, max_length: int) -> str:
    """Return the code for vLLM, or the reason why that cannot serve this export."""
    try:
        prompts.sizing.check_for_vllm()
    except UserError as error:
        return f"{error}."
    thinking_argument = ""
    if "enable_thinking" in prompts.template_kwargs:
        thinking_argument = f'\n    chat_template_kwargs={{"enable_thinking": {usage.enable_thinking}}},'
    return _VLLM.format(
        max_length=max_length,
        messages=_messages_code(usage, prompts, '{"type": "image_pil", "image_pil": image}'),
        max_tokens=usage.max_response_length,
        thinking_argument=thinking_argument,
    )


def _metadata(base_model: str) -> str:
    """Return the YAML that the hub reads. A base model in a local folder is not named."""
    lines = ["library_name: transformers", "pipeline_tag: image-text-to-text"]
    if _HUB_NAME.fullmatch(base_model) and not Path(base_model).exists():
        lines.append(f"base_model: {base_model}")
    return "\n".join(lines)


def _results(scores: BeforeAfter, in_4bit: bool) -> str:
    """Return the card's Results section: the held-out scores before and after training, with caveats.

    `in_4bit` is whether the run trained adapters on 4-bit weights.
    """
    if not scores.scores:
        return "These weights were not scored on held-out rows under these pixel limits."
    lines = [f"- {score}" for score in scores.scores]
    if scores.agreement:
        lines.append("\nAgreement is measured on rows that have no answers. The two can agree and be wrong.")
    if in_4bit:
        lines.append("\nTraining scored the adapters on 4-bit weights. Here they are merged into whole ones.")
    return "\n".join(lines)


def _prompt(usage: Usage) -> str:
    """Return the card's Prompt section: training's question, whether all rows asked it, any system prompt."""
    if usage.prompt is None:
        paragraphs = ["The training rows' questions are not known, or had several images or turns."]
    elif usage.prompt_is_shared:
        paragraphs = [f"It was trained with this prompt. `{IMAGE_MARK}` stands for the image."]
    else:
        paragraphs = [
            f"The training rows asked different questions. In this one, `{IMAGE_MARK}` is the image."
        ]
    if usage.prompt is not None:
        paragraphs.append(_as_code_block(usage.prompt))
    if usage.system_prompt:
        paragraphs += ["Its system prompt:", _as_code_block(usage.system_prompt)]
    return "\n\n".join(paragraphs)


def _images(usage: Usage, limits: ImageLimits) -> str:
    """Return the card's Images section: the export's pixel limits, and whether to draw a red box."""
    lines = []
    if limits.max_pixels:
        lines.append(f"- An image has at most {limits.max_pixels} pixels. The processor here scales it.")
    if limits.min_pixels:
        lines.append(f"- An image has at least {limits.min_pixels} pixels. The processor here scales it.")
    if not limits.splitting:
        lines.append("- An image is one tile. The processor here does not split it.")
    if not lines:
        lines.append("- The pixel limits are the base model's.")
    if usage.red_box:
        lines.append("- Training images had a red box. Draw one, as `opdv predict --box X1,Y1,X2,Y2` does.")
    return "\n".join(lines)


def _messages_code(usage: Usage, prompts: PromptBuilder, image_item: str) -> str:
    """Return Python code for the chat's messages, in which the code `image_item` stands for the image."""
    context = (Turn("system", usage.system_prompt),) if usage.system_prompt else ()
    messages: list[Message] = prompts.messages(View(usage.prompt or _STAND_IN_PROMPT, context=context))
    lines = ["["]
    for message in messages:
        lines.append(f'    {{"role": "{message["role"]}", "content": [')
        for item in message["content"]:
            code = image_item if item["type"] == "image" else _as_literal(item)
            lines.append(f"        {code},")
        lines.append("    ]},")
    lines.append("]")
    return "\n".join(lines)


def _as_literal(item: dict[str, str]) -> str:
    """Return a dictionary of strings as one line of Python, with no backtick that could end a code block."""
    return json.dumps(item, ensure_ascii=False).replace("`", r"\x60")


def _as_code_block(text: str) -> str:
    """Indent a user's text, so that Markdown shows it as it is."""
    return "\n".join(f"    {line}" for line in text.splitlines())


def _plain_name(name: str) -> str:
    """Return a name without the characters that mean something in Markdown."""
    return re.sub(r"[^\w. -]", "-", name)
