"""Chat rows (OpenAI, Hugging Face, verl and ShareGPT spellings) as one question and its reply."""

import reprlib
from typing import Any

from megatron_opdv.data.records.columns import IMAGE_KEYS
from megatron_opdv.data.types import IMAGE_MARK

_ROLES = {"human": "user", "gpt": "assistant", "developer": "system"}


def read_chat(messages: list[Any]) -> tuple[str, list[Any], str | None]:
    """The question, the images that the messages themselves hold, and the reply. Raises ValueError."""
    roles: list[str] = []
    texts: list[str] = []
    images: list[Any] = []
    for message in messages:
        if not isinstance(message, dict):
            raise ValueError(f"a message is an object with `role` and `content`, not {reprlib.repr(message)}")
        role = str(message.get("role") or message.get("from")).lower()
        roles.append(_ROLES.get(role, role))
        content = message.get("content", message.get("value"))
        parts = content if isinstance(content, list) else [content]
        texts.append("".join(_part(part, images) for part in parts))
    system = texts.pop(0) if roles[0] == "system" else None
    if roles[system is not None :] not in (["user"], ["user", "assistant"]):
        raise ValueError(
            f"the messages' roles are {reprlib.repr(roles)}, but a row is one user turn, with at most "
            "a system message before it and a reply after it; give each question a row of its own"
        )
    if not texts[0].strip():
        raise ValueError("the user's message is empty; put the question in it")
    question = f"{system}\n\n{texts[0]}" if system else texts[0]
    return question, images, texts[1] if len(texts) > 1 else None


def _part(part: Any, images: list[Any]) -> str:
    match part:
        case None:
            return ""
        case str(text) | {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return text
        case {"type": "text", "value": str(text)}:
            return text
        case {"type": "image" | "image_url" | "input_image"}:
            if any(part.get(key) for key in IMAGE_KEYS):
                images.append(part)
            return IMAGE_MARK
    raise ValueError(f"a message holds only text and images, not {reprlib.repr(part)}")
