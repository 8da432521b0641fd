"""A record's question as chat turns and a reply. A bad one raises ValueError.

Plain questions are read, and chats in the spellings of OpenAI, Hugging Face, verl, ShareGPT and Alpaca.

A record is one row as its file holds it, and `fields` are its filled columns under their known names.
`problem` is the field of the question. A "mark" is the `<image>` placeholder. A "printed" chat is a list of
messages that was written into one cell as text.
"""

import json
import re
import reprlib
from typing import Any, NamedTuple

from megatron_opdv.data.records.columns import IMAGE_KEYS, Fields, field_value
from megatron_opdv.data.records.question import checked_text, parse_literal, with_image_marks
from megatron_opdv.data.types import IMAGE_MARK, Turn

MAX_TURNS = 1000
_ROLE_ALIASES = {"human": "user", "gpt": "assistant", "developer": "system"}
_PRINTED_ROLE = re.compile(r"""["'](role|from)["']\s*:\s*["'](user|human|system|assistant|gpt)["']""")
_PRINTED_LIST_OF_OBJECTS = re.compile(r"""\s*\[\s*\{\s*["']""")


class Chat(NamedTuple):
    """A record's conversation.

    Attributes:
        turns: The messages up to the question, which is the last.
        images: The images that the messages themselves hold, still as the record gives them.
        reply: The assistant's answer to the question, or None.
    """

    turns: list[Turn]
    images: list[Any]
    reply: Any


def read_chat(fields: Fields, record: dict[str, Any]) -> Chat:
    """Read the question, be it plain text, a list of messages or Alpaca's columns.

    Args:
        fields: The record's known columns.
        record: All of its columns, which the error lists if the question is missing.
    """
    question = field_value(fields, "problem")
    if question is None:
        raise ValueError(_missing_question_message(record))
    if isinstance(question, str):
        # Under the name `problem`, a list of objects may be the question's own text.
        lists_objects = "problem" not in fields and _PRINTED_LIST_OF_OBJECTS.match(question)
        if lists_objects or _is_printed_chat(question):
            question = _parse_printed_chat(question)
    if isinstance(question, list):
        return _read_messages(question)
    if not isinstance(question, str):
        raise ValueError(f"the question must be text or a list of messages, not {reprlib.repr(question)}")
    if "instruction" in fields and question is fields["instruction"]:
        return _read_alpaca(question, fields)
    return Chat([Turn("user", question)], images=[], reply=None)


def read_completion(completion: Any) -> Any:
    """Return the reply of a prompt-completion row, from a text or a list with one assistant's message."""
    if isinstance(completion, str):
        if not _is_printed_chat(completion):
            return completion.strip()
        completion = _parse_printed_chat(completion)
    if not isinstance(completion, list):
        return completion
    is_one_message = len(completion) == 1 and isinstance(completion[0], dict)
    if not is_one_message or _role_of(completion[0]) != "assistant":
        raise ValueError(
            f"`completion` must be a text or one message of the assistant, not {reprlib.repr(completion)}; "
            "move the earlier messages to `prompt`"
        )
    return _text_of(completion[0], images=[])


def with_system_message(turns: list[Turn], system: Any) -> list[Turn]:
    """Return the turns after the `system` column's message. The chat's own system message wins over it."""
    if system is None or turns[0].role == "system":
        return turns
    if not isinstance(system, str):
        raise ValueError(f"`system` must be text, not {reprlib.repr(system)}")
    return [Turn("system", system), *turns]


def merge_system_message(turns: list[Turn]) -> list[Turn]:
    """Return the turns with the system message, if there is one, moved to the start of the first question."""
    if turns[0].role != "system":
        return turns
    system, first_question, *rest = turns
    return [Turn("user", f"{system.text}\n\n{first_question.text}"), *rest]


def mark_images(turns: list[Turn], image_count: int) -> list[Turn]:
    """Return the turns with one <image> mark for each of `image_count` images.

    If no turn has a mark, they go before the user's first message. Raises ValueError if the number of
    marks is wrong, or one is in a turn that is not the user's.
    """
    checked_text("".join(turn.text for turn in turns))  # raises if the chat is too long or not UTF-8
    if any(IMAGE_MARK in turn.text for turn in turns if turn.role != "user"):
        raise ValueError("an earlier reply holds an image, which only the user's messages may; move it there")

    questions = [index for index, turn in enumerate(turns) if turn.role == "user"]
    with_images = [index for index in questions if "<image" in turns[index].text]  # <image 1> counts too
    if len(with_images) <= 1:
        index = with_images[0] if with_images else questions[0]
        marked = list(turns)
        marked[index] = Turn("user", with_image_marks(turns[index].text, image_count))
        return marked

    marks = sum(turn.text.count(IMAGE_MARK) for turn in turns)
    if marks != image_count:
        raise ValueError(
            f"the chat has {marks} {IMAGE_MARK} mark(s), but `images` has {image_count}; give one for each"
        )
    return turns


def _missing_question_message(record: dict[str, Any]) -> str:
    """Say that the record has no question, and which columns it has instead."""
    found = reprlib.Repr(maxlist=12).repr(list(record))
    for value in record.values():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            found += "; if the rows are a list inside this object, save that list alone"
            break
    return (
        "the question is missing or empty; put it in `problem`, "
        f"or name its column with --column problem=NAME (the row has {found})"
    )


def _is_printed_chat(text: str) -> bool:
    """Return whether the text is chat messages that a spreadsheet or pandas wrote into one cell."""
    starts_like_messages = re.match(r"\s*([\[(]\s*)?\{", text)
    return bool(starts_like_messages and _PRINTED_ROLE.search(text))


def _parse_printed_chat(text: str) -> list[Any]:
    """Return the messages of a chat that is written as JSON, or as Python prints it."""
    try:
        value = json.loads(text)
    except ValueError as json_error:
        try:
            value = parse_literal(text)
        except ValueError:
            raise ValueError(
                f"the chat {reprlib.repr(text)} is not valid JSON ({json_error}); "
                "write it with `json.dumps`, or save the rows as JSON lines or parquet"
            ) from None
    if isinstance(value, list | tuple):
        return list(value)
    return [value]


def _read_messages(messages: list[Any]) -> Chat:
    """Read a list of messages. A final message of the assistant becomes the reply.

    Consecutive user or system messages are joined. It raises ValueError if the roles do not alternate, or a
    message before the reply is empty; an empty system message is dropped.
    """
    if not messages:
        raise ValueError("the chat has no message; put the question in it")
    if len(messages) > MAX_TURNS:
        raise ValueError(f"the chat has {len(messages):,} messages; the limit is {MAX_TURNS:,}")

    turns: list[Turn] = []
    images: list[Any] = []
    for message in messages:
        if not isinstance(message, dict):
            raise ValueError(f"a message is an object with `role` and `content`, not {reprlib.repr(message)}")
        role = _role_of(message)
        text = _text_of(message, images)
        if turns and turns[-1].role == role and role != "assistant":  # often a question, then its image
            previous = turns.pop()
            text = "\n".join(part for part in (previous.text, text) if part)
        turns.append(Turn(role, text))
    _require_alternating([turn.role for turn in turns])

    reply = None
    if turns[-1].role == "assistant":
        reply = turns.pop().text
    for role, text in turns:
        if role != "system" and not text.strip():
            raise ValueError(f"the {role}'s message is empty; put its text in it")
    nonempty_turns = [turn for turn in turns if turn.text]  # only a system message can be empty
    return Chat(nonempty_turns, images, reply)


def _require_alternating(roles: list[str]) -> None:
    """Raise ValueError unless the roles are an optional system, then user, assistant, user and so on."""
    dialogue = roles[1:] if roles[0] == "system" else roles
    expected = [_alternating_role(index) for index in range(len(dialogue))]
    if not dialogue or dialogue != expected:
        raise ValueError(
            f"the messages' roles are {reprlib.repr(roles)}, but user and assistant must take turns, "
            "with the user first and at most a system message before them; join or remove the others"
        )


def _alternating_role(index: int) -> str:
    """Return who speaks the message at `index` of a dialogue that the user opens."""
    return "user" if index % 2 == 0 else "assistant"


def _read_alpaca(instruction: str, fields: Fields) -> Chat:
    """Read Alpaca's form: `input` goes under the instruction, and `history` lists the earlier turns."""
    history = fields.get("history", [])
    if not isinstance(history, list) or not all(_is_pair(item) for item in history):
        raise ValueError(f"`history` must list [question, reply] pairs, not {reprlib.repr(history)}")
    texts = []
    for pair in history:
        texts.extend(pair)
    if "input" in fields:
        instruction += f"\n{fields['input']}"
    texts.append(instruction)
    messages = [{"role": _alternating_role(index), "content": text} for index, text in enumerate(texts)]
    chat = _read_messages(messages)
    return Chat(chat.turns, chat.images, reply=fields.get("output"))


def _is_pair(item: Any) -> bool:
    return isinstance(item, list) and len(item) == 2


def _role_of(message: dict[str, Any]) -> str:
    """Return the message's role, with ShareGPT's and OpenAI's other spellings as ours."""
    role = str(message.get("role") or message.get("from")).lower()
    return _ROLE_ALIASES.get(role, role)


def _text_of(message: dict[str, Any], images: list[Any]) -> str:
    """Return the message's text, with a mark for each of its images. Those are appended to `images`."""
    content = message.get("content", message.get("value"))
    parts = content if isinstance(content, list) else [content]
    return "".join(_text_of_part(part, images) for part in parts)


def _text_of_part(part: Any, images: list[Any]) -> str:
    """Return the text of one part of a message's content; for an image, IMAGE_MARK.

    An image part that holds its image, and does not only stand for one, is appended to `images`.
    """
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
