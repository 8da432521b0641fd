"""Chat rows (OpenAI, Hugging Face, verl, ShareGPT and Alpaca spellings) as turns and a reply."""

import ast
import json
import re
import reprlib
from typing import Any, NamedTuple

from megatron_opdv.data.records.columns import IMAGE_KEYS
from megatron_opdv.data.records.question import checked_text, marked
from megatron_opdv.data.types import IMAGE_MARK, Turn

MAX_TURNS = 1000
_ROLES = {"human": "user", "gpt": "assistant", "developer": "system"}
_PRINTED_MESSAGE = re.compile(r"""["'](role|from)["']\s*:\s*["'](user|human|system|assistant|gpt)["']""")


class Chat(NamedTuple):
    turns: list[Turn]  # the last is the question
    images: list[Any]  # those that the messages themselves hold
    reply: Any


def read_chat(messages: list[Any]) -> Chat:
    """Raises ValueError."""
    if not messages:
        raise ValueError("the chat has no message; put the question in it")
    if len(messages) > MAX_TURNS:
        raise ValueError(f"the chat has {len(messages):,} messages; the limit is {MAX_TURNS:,}")
    turns: list[Turn] = []
    images: list[Any] = []
    for message in messages:
        if not isinstance(message, dict):
            raise ValueError(f"a message is an object with `role` and `content`, not {reprlib.repr(message)}")
        role = _role(message)
        text = _content(message, images)
        if turns and turns[-1].role == role and role != "assistant":  # often a question, then its image
            text = "\n".join(filter(None, [turns.pop().text, text]))
        turns.append(Turn(role, text))
    roles = [turn.role for turn in turns]
    spoken = roles[roles[0] == "system" :]
    if not spoken or spoken != (["user", "assistant"] * len(spoken))[: len(spoken)]:
        raise ValueError(
            f"the messages' roles are {reprlib.repr(roles)}, but user and assistant must take turns, "
            "with the user first and at most a system message before them; join or remove the others"
        )
    reply = turns.pop().text if roles[-1] == "assistant" else None
    if empty := next((role for role, text in turns if role != "system" and not text.strip()), None):
        raise ValueError(f"the {empty}'s message is empty; put its text in it")
    return Chat([turn for turn in turns if turn.text], images, reply)


def is_printed_chat(text: str) -> bool:
    """Whether the text is chat messages that a spreadsheet or pandas wrote into one cell."""
    return bool(re.match(r"\s*([\[(]\s*)?\{", text) and _PRINTED_MESSAGE.search(text))


def parse_printed_chat(text: str) -> list[Any]:
    """The messages of a chat that is written as JSON, or as Python prints it. Raises ValueError."""
    try:
        value = json.loads(text)
    except ValueError as error:
        try:
            value = ast.literal_eval(checked_text(text).strip())
        except (SyntaxError, ValueError, TypeError, MemoryError):
            raise ValueError(
                f"the chat {reprlib.repr(text)} is not valid JSON ({error}); write it with `json.dumps`, "
                "or save the rows as JSON lines or parquet"
            ) from None
    return list(value) if isinstance(value, list | tuple) else [value]


def read_completion(completion: Any) -> Any:
    """The reply of a prompt-completion row: a text, or a list with one message of the assistant."""
    if isinstance(completion, str) and is_printed_chat(completion):
        completion = parse_printed_chat(completion)
    if not isinstance(completion, list):
        return completion.strip() if isinstance(completion, str) else completion
    if len(completion) != 1 or not isinstance(completion[0], dict) or _role(completion[0]) != "assistant":
        raise ValueError(
            f"`completion` must be a text or one message of the assistant, not {reprlib.repr(completion)}; "
            "move the earlier messages to `prompt`"
        )
    return _content(completion[0], images=[])


def read_instruction(instruction: str, fields: dict[str, Any]) -> Chat:
    """Alpaca's form: `input` goes under the instruction, and `history` lists the earlier turns."""
    history = fields.get("history", [])
    if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
        raise ValueError(f"`history` must list [question, reply] pairs, not {reprlib.repr(history)}")
    texts = [text for pair in history for text in pair]
    texts.append(instruction + (f"\n{fields['input']}" if "input" in fields else ""))
    messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
    return read_chat(messages)._replace(reply=fields.get("output"))


def with_system(turns: list[Turn], system: Any) -> list[Turn]:
    """The chat's own system message wins over a column's."""
    if system is None or turns[0].role == "system":
        return turns
    if not isinstance(system, str):
        raise ValueError(f"`system` must be text, not {reprlib.repr(system)}")
    return [Turn("system", system), *turns]


def pasted(turns: list[Turn]) -> list[Turn]:
    """With the system message at the start of the first question."""
    if turns[0].role != "system":
        return turns
    return [Turn("user", f"{turns[0].text}\n\n{turns[1].text}"), *turns[2:]]


def marked_turns(turns: list[Turn], images: int) -> list[Turn]:
    """With one IMAGE_MARK for each image. Where there is none, they go before the first question."""
    checked_text("".join(turn.text for turn in turns))
    asking = [place for place, turn in enumerate(turns) if turn.role == "user"]
    if any(IMAGE_MARK in text for role, text in turns if role != "user"):
        raise ValueError("an earlier reply holds an image, which only the user's messages may; move it there")
    showing = [place for place in asking if "<image" in turns[place].text] or asking[:1]
    marks = sum(turn.text.count(IMAGE_MARK) for turn in turns)
    if len(showing) == 1:
        return [
            Turn(role, marked(text, images) if i in showing else text) for i, (role, text) in enumerate(turns)
        ]
    if marks != images:
        raise ValueError(
            f"the chat has {marks} {IMAGE_MARK} mark(s), but `images` has {images}; give one for each"
        )
    return turns


def _role(message: dict[str, Any]) -> str:
    role = str(message.get("role") or message.get("from")).lower()
    return _ROLES.get(role, role)


def _content(message: dict[str, Any], images: list[Any]) -> str:
    """The message's text, with a mark for each of its images. Those are appended to `images`."""
    content = message.get("content", message.get("value"))
    parts = content if isinstance(content, list) else [content]
    return "".join(_part(part, images) for part in parts)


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
