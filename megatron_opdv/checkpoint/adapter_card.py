"""The README.md of an exported adapter: how to load it so that images are resized as in training.

PEFT loads no processor. `transformers.pipeline` and vLLM load the base model's, whatever an adapter's
folder holds, so each must be told of the run's limits.
"""

import json
import shlex
from typing import Any

from megatron_opdv.rollout.vllm.launch import lora_rank_limit

FILE = "README.md"

_CARD = """\
# A LoRA adapter

The processor in this folder resizes images as training did. The base model's may give longer prompts than
the adapter has seen. `ADAPTER` stands for this folder.

With transformers and PEFT:

```python
from transformers import AutoModelForImageTextToText, AutoProcessor, pipeline

model = AutoModelForImageTextToText.from_pretrained(ADAPTER)
processor = AutoProcessor.from_pretrained(ADAPTER)
ask = pipeline("image-text-to-text", model=model, processor=processor)
```

vLLM reads only the weights from this folder, so its command must carry the limits:

```bash
{command}
```
"""

FOUR_BIT_NOTE = """
This adapter was trained with the linear layers of the language model's blocks in 4 bits: bitsandbytes' NF4,
in blocks of 64, with no double quantisation. The commands above put it on the unquantised weights.
"""


def adapter_card(base_model: str, rank: int, processor_kwargs: dict[str, Any]) -> str:
    """Return the text of an exported adapter's README.md.

    Args:
        base_model: The name or the folder of the model that the adapter is for.
        rank: The adapter's LoRA rank.
        processor_kwargs: The settings with which the base model's processor resizes images as in training.
    """
    command = ["vllm", "serve", base_model, "--enable-lora", "--lora-modules", "adapter=ADAPTER"]
    command += ["--max-lora-rank", str(lora_rank_limit(rank) or rank)]
    if processor_kwargs:
        command += ["--mm-processor-kwargs", json.dumps(processor_kwargs)]
    return _CARD.format(command=shlex.join(command))
