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


def vllm_command(base: str, adapter: str, rank: int, processor_kwargs: dict[str, Any]) -> str:
    """Return the shell command that serves `adapter` on `base`, with these settings of the processor."""
    words = ["vllm", "serve", base, "--enable-lora", "--lora-modules", f"adapter={adapter}"]
    words += ["--max-lora-rank", str(lora_rank_limit(rank) or rank)]
    if processor_kwargs:
        words += ["--mm-processor-kwargs", json.dumps(processor_kwargs)]
    return shlex.join(words)


def adapter_card(base: str, rank: int, processor_kwargs: dict[str, Any]) -> str:
    return _CARD.format(command=vllm_command(base, "ADAPTER", rank, processor_kwargs))
