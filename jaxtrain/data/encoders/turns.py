"""Conversations in the common formats, all read as turns.

A turn is a dict with `role` and `content`, as transformers' chat templates take it.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from pydantic import Field

from jaxtrain.data.encoders.base import Fitted, find_column
from jaxtrain.data.encoders.columns import all_named, first_group, first_named, not_ids, of_kind
from jaxtrain.data.encoders.labels import meaning
from jaxtrain.data.sources.base import Chunk, Source, column_key
from jaxtrain.data.sources.cells import as_text, parse_literal
from jaxtrain.data.splits import read
from jaxtrain.errors import UserError

Turn = dict[str, Any]

_CHAT_NAMES = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue")
_PAIRS = [
    # The prompt, what may follow it in the same turn, and the answer.
    ("prompt", (), ("completion", "response", "output", "answer")),
    ("instruction", ("input", "context"), ("output", "response", "answer", "completion")),
    ("question", ("context", "passage"), ("answer", "response", "solution", "output")),
    ("query", (), ("response", "answer")),
    ("problem", (), ("solution", "answer")),
    ("input", (), ("output", "response")),
    ("context", (), ("response",)),
    ("user", (), ("assistant",)),
    ("human", (), ("assistant", "gpt")),
]
_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "ai", "bard", "bing"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
    "tool_call": "function_call",
}
_JUDGED_ENDINGS = "", "_response", "_messages", ".value", ".content"
_JUDGED = [
    *((f"chosen{end}", f"rejected{end}") for end in _JUDGED_ENDINGS),
    ("response_chosen", "response_rejected"),
    ("messages", "rejected_response"),
    ("response", "rejected_response"),
]
_SHARED_BY_CALLS = "role", "weight", "loss_weight"
_TURN = re.compile(r"\s*\[\s*\{'(role|from|content)': ")
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant):")
_VERDICT = re.compile(
    r"(.+_)?(label|kto_tag|rating|thumbs(_up)?|feedback|vote|liked|accepted|approved|correct|good)"
)
_BAD = {"no", "bad", "down", "thumbs_down", "negative", "rejected", "wrong", "incorrect", "dislike"}


class Conversation(NamedTuple):
    turns: list[Turn]
    scored: list[int]
    """The places of the turns to learn from."""
    tools: list[Any] | None = None
    is_text: bool = False
    """Whether the prompt was given as a text, and not as turns."""


class Form(Fitted):
    """Which columns hold what."""

    prompt: list[str] = Field(default_factory=list)
    """Texts that are joined into the user's turn, or turns that are not scored."""
    answer: str
    """The assistant's text, or turns whose assistant ones are scored. Empty if none is given."""
    beside: dict[str, str] = Field(default_factory=dict)
    """The columns of the `system` turn, the `tools` and the `history`, if there are such."""
    is_spaced: bool = False
    """Whether a prompt ends as its answer should follow it, so that the two can just be joined."""
    transcripts: bool = False
    """Whether a text of `Human:` and `Assistant:` paragraphs is read as those turns."""

    @property
    def columns(self) -> list[str]:
        return [*self.prompt, *filter(None, [self.answer]), *self.beside.values()]

    @classmethod
    def of(cls, source: Source, prompt: list[str], answer: str) -> "Form":
        usual = {"system": ["system", "system_prompt"], "tools": ["tools"], "history": ["history"]}
        if _holds_schemas(source, "functions"):  # OpenAI's older name.
            usual["tools"].append("functions")
        found = {role: first_named(source, names) for role, names in usual.items()}
        beside = {role: c for role, c in found.items() if c and c not in (answer, *prompt)}
        is_asked = any(column_key(name) == first for name in prompt for first, _, _ in _PAIRS[1:])
        is_spaced = len(prompt) == 1 and not is_asked and not beside
        return cls(prompt=prompt, answer=answer, beside=beside, is_spaced=is_spaced)

    def within(self, source: Source) -> "Form":
        """By the names of a source, which may lack an optional column, or be of another form."""
        needed = [*self.prompt[:1], self.answer]
        if not all(map(source.find, needed)) and (
            other := find_form(source, source.find(self.answer)) or find_form(source)
        ):
            return self._as(source, other.prompt, other.answer)
        *prompt, answer = (find_column(source, name, "data.inputs") for name in needed)
        found = self._as(source, prompt, answer)
        return found.model_copy(update={"is_spaced": self.is_spaced and not found.beside})

    def asking(self, source: Source) -> "Form":
        """As `within`, for a source that may have prompts and no answers."""
        answer = (self.answer and source.find(self.answer)) or ""
        if first := source.find([*self.prompt, self.answer][0]):
            return self._as(source, [first] if self.prompt else [], answer)
        if other := find_form(source):
            return self._as(source, other.prompt, other.answer)
        for name, more, _ in _PAIRS:
            if source.find(name):
                return self._as(source, all_named(source, [name, *more])[:2], "")
        texts = not_ids(name for name in of_kind(source, source.columns, "text") if name != answer)
        if len(texts) == 1:
            return self._as(source, texts, "")
        raise UserError(
            f"{source.name} has no column {(self.prompt or [self.answer])[0]!r}, nor any other "
            "with prompts or chats. Name the column of prompts so, or `prompt`."
        )

    def _as(self, source: Source, prompt: list[str], answer: str) -> "Form":
        """With whatever else training put in the user's turn, such as Alpaca's `input`."""
        more = [name for name in all_named(source, self.prompt[1:]) if name != answer]
        found = Form.of(source, list(dict.fromkeys(prompt and prompt + more)), answer)
        return found.model_copy(update={"transcripts": self.transcripts})

    def read(self, rows: Chunk) -> Iterator[Conversation]:
        cells = {name: rows.values(name) for name in self.columns}
        for name in cells:
            if rows.source.about(name).is_padded:
                cells[name] = _without_nulls(cells[name])
        for index in range(len(rows)):
            try:
                yield self._conversation({name: cells[name][index] for name in cells})
            except ValueError as error:
                raise UserError(
                    f"{rows.locate(index)}: {error}. Correct or remove the row."
                ) from None

    def _conversation(self, row: dict[str, Any]) -> Conversation:
        beside = {role: row[name] for role, name in self.beside.items()}
        if self.transcripts:
            row = {name: _from_transcript(cell) for name, cell in row.items()}
        turns = _history(beside.get("history"))
        is_text = bool(self.prompt)
        if len(self.prompt) == 1 and is_chat(row[self.prompt[0]]):
            turns, is_text = turns + _turns(row[self.prompt[0]]), False
        elif self.prompt:
            parts = [_text(row[name], repr(name)) for name in self.prompt]
            turns.append({"role": "user", "content": "\n\n".join(filter(str.strip, parts))})
        if not self.answer:
            own = []
        elif self.prompt and not is_chat(row[self.answer]):
            own = [{"role": "assistant", "content": _text(row[self.answer], repr(self.answer))}]
        else:
            own = _turns(row[self.answer])
            if turns and own[: len(turns)] == turns:  # Some sets repeat the prompt in the answer.
                own = own[len(turns) :]
        first, turns = len(turns), turns + own
        system = _text(beside.get("system"), "the system prompt")
        if system.strip() and turns[0]["role"] != "system":
            first, turns = first + 1, [{"role": "system", "content": system}, *turns]
        weights = [turn.pop("weight", turn.pop("loss_weight", 1)) for turn in turns]
        if any(weight not in (0, 1) for weight in weights):
            raise ValueError("a turn's weight, or loss_weight, must be 0 or 1")
        scored = [p for p in assistant_places(turns) if p >= first and weights[p]]
        return Conversation(turns, scored, _tools(beside.get("tools")), is_text)


def assistant_places(turns: list[Turn]) -> list[int]:
    return [place for place, turn in enumerate(turns) if turn["role"] == "assistant"]


def as_conversation(asked: Any, system: str | None) -> Conversation:
    """A text, a list of turns, or a dict with `messages` and perhaps `tools`."""
    if is_text := isinstance(asked, str):
        asked = [{"role": "user", "content": asked}]
    row = asked if isinstance(asked, dict) else {"messages": asked}
    if row.keys() - {"tools"} != {"messages"} or not isinstance(row["messages"], list):
        raise ValueError("give a text, a list of turns, or a dict of messages and tools")
    turns = _turns(row["messages"])
    if system is not None and turns[0]["role"] == "system":
        raise ValueError("the chat has a system turn already, so leave one of the two out")
    first = [] if system is None else [{"role": "system", "content": _text(system, "system")}]
    return Conversation(first + turns, [], _tools(row.get("tools")), is_text)


def find_form(source: Source, answer: str | None = None) -> Form | None:
    """The conversation that a table's columns make up, if any; one that ends in `answer`."""
    if source.layout != "table":
        return None
    chats = chat_columns(source)
    named = [name for name in all_named(source, _CHAT_NAMES) if name in chats]
    if named and answer in (None, named[0]):
        return Form.of(source, [], named[0])
    for first, more, answers in _PAIRS:
        prompt, last = source.find(first), answer or first_named(source, answers)
        if prompt and last and last != prompt:
            rest = [name for name in all_named(source, more) if name != last]
            return Form.of(source, [prompt, *rest[:1]], last)
    if answer and named:
        return Form.of(source, [named[0]], answer)
    if answer in chats or (answer is None and len(chats) == 1):
        return Form.of(source, [], answer or chats[0])
    return None


def _holds_schemas(source: Source, name: str) -> bool:
    column = source.find(name)
    for cell in next(read(source, [column], 200)).values(column) if column else ():
        tools = parse_literal(cell) if isinstance(cell, str) else cell
        if isinstance(tools, list) and tools:
            return all(isinstance(tool, dict) and "name" in tool for tool in tools)
    return False


def chat_columns(source: Source) -> list[str]:
    if not (maybe := of_kind(source, source.columns, "messages", "list", "text")):
        return []
    rows, typed = next(read(source, maybe, at_once=20)), of_kind(source, maybe, "messages")
    return [name for name in maybe if name in typed or any(map(is_chat, rows.values(name)))]


def is_chat(cell: Any) -> bool:
    if isinstance(cell, str) and re.match(r"\s*\[\s*\{", cell):
        # One that is cut short is then refused, and not taken for plain text.
        return is_chat(parsed) if (parsed := parse_literal(cell)) else bool(_TURN.match(cell))
    first = cell[0] if isinstance(cell, list) and cell else None
    return isinstance(first, dict) and ("role" in first or "from" in first)


def judged_columns(source: Source) -> list[str]:
    """Those of the chosen and the rejected answers, or none. A lone turn is read as its fields."""
    return first_group(source, _JUDGED, among=source.columns)


def refuse_judged(source: Source, form: Form | None, answer: str | None) -> None:
    """Answers that are marked as bad must not be learned as if they were good."""
    if not answer and (judged := judged_columns(source)):
        raise UserError(
            f"{source.name} has {judged[0]!r} and {judged[1]!r} answers. Set task: preference. Or "
            f"name {judged[0]!r} in data.target, to learn from those alone."
        )
    if form and (verdict := bad_verdict(source, form)):
        place, name, text = verdict
        keys = f"data.inputs: [{', '.join(form.prompt or [form.answer])}]"
        keys += f" and data.target: {form.answer}" if form.prompt else ""
        raise UserError(
            f"{place}: {name!r} is {text}, which marks the answer as bad. Remove such rows; or, "
            f"to learn from them all, set {keys}."
        )


def bad_verdict(source: Source, form: Form) -> tuple[str, str, str] | None:
    """The place, column and cell that first mark a conversation as bad."""
    others = of_kind(source, source.columns, "number", "text")
    for name in (n for n in others if _VERDICT.fullmatch(column_key(n)) and n not in form.columns):
        for rows in read(source, [name]):
            for index, text in enumerate(rows.texts(name)):
                if meaning(text.strip().lower()) in {*_BAD, 0, -1}:
                    return rows.locate(index), name, text
    return None


def is_transcript(cell: Any) -> bool:
    return isinstance(cell, str) and cell.lstrip().startswith("Human:") and "\n\nAssistant:" in cell


def _from_transcript(cell: Any) -> Any:
    """A prompt ends with the assistant's name alone, and its answer starts with a space."""
    if not is_transcript(cell):
        return cell.strip() if isinstance(cell, str) else cell
    parts = [part.strip() for part in _SPEAKER.split(cell)[1:]]
    turns = [{"role": a, "content": b} for a, b in zip(parts[::2], parts[1::2], strict=True)]
    return turns if turns[-1]["content"] else turns[:-1]


def _turns(cell: Any) -> list[Turn]:
    cell = parse_literal(cell) if isinstance(cell, str) else cell
    if not isinstance(cell, list) or not cell or not all(isinstance(t, dict) for t in cell):
        raise ValueError("a conversation must be a list of turns, each with a role and content")
    turns: list[Turn] = []
    for given in cell:
        turn, role = _turn(given), str(given.get("role") or given.get("from")).strip().lower()
        last = turns[-1] if turns else {}
        if role == "tool_call" and all(last.get(key) == turn.get(key) for key in _SHARED_BY_CALLS):
            # ms-swift gives each call a turn of its own, but the assistant makes them at once.
            last["tool_calls"] = [*last.get("tool_calls", ()), *turn.get("tool_calls", ())]
        else:
            turns.append(turn)
    return turns


def _turn(given: Turn) -> Turn:
    turn = {key: value for key, value in given.items() if value is not None}
    role = turn.pop("role", None) or turn.pop("from", None)
    keys = [key for key in ("content", "value", "text") if key in turn]
    calls = _structure(turn.pop("tool_calls", None) or turn.pop("function_call", None))
    if not isinstance(role, str) or not (keys or calls):
        raise ValueError("each turn needs a role and content")
    role, content = role.strip().lower(), turn.pop(keys[0]) if keys else ""
    role = _ROLES.get(role, role)
    if role == "function_call":
        role, content, calls = "assistant", "", _structure(content)
    elif role == "tool" and isinstance(content, dict | list) and not _are_parts(content):
        content = json.dumps(content, ensure_ascii=False)  # A tool answers in JSON.
    turn = {"role": role, "content": _text(content, "a turn")} | turn
    if calls:
        turn["tool_calls"] = [_call(c) for c in (calls if isinstance(calls, list) else [calls])]
    return turn


def _call(given: Any) -> dict[str, Any]:
    function = given.get("function", given) if isinstance(given, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError("a tool call needs a name and arguments")
    arguments = _structure(function.get("arguments", function.get("parameters"))) or {}
    if not isinstance(arguments, dict):
        raise ValueError(f"the arguments of {function['name']} must be a JSON object")
    outer = given if "function" in given else {"type": "function"}
    return outer | {"function": {"name": function["name"], "arguments": arguments}}


def _tools(cell: Any) -> list[Any] | None:
    tools = _structure(cell)
    tools = [_structure(tool) for tool in (tools if isinstance(tools, list) else [tools]) if tool]
    if not all(isinstance(tool, dict) for tool in tools):
        raise ValueError("tools must be a list of JSON schemas")
    return tools or None


def _history(cell: Any) -> list[Turn]:
    """Earlier turns, or pairs of a question and its answer."""
    if is_chat(cell):
        return _turns(cell)
    pairs = _structure(cell) or []
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise ValueError("history must be a list of turns, or of [question, answer] pairs")
    roles = "user", "assistant"
    return [
        {"role": roles[i], "content": _text(pair[i], "history")} for pair in pairs for i in (0, 1)
    ]


def _structure(cell: Any) -> Any:
    """A list or an object, which may have been saved as its JSON."""
    if isinstance(cell, list | dict):
        return cell
    if not (text := as_text(cell).strip()):
        return None
    if text.startswith('"'):  # It has been encoded twice.
        with suppress(ValueError):
            text = json.loads(text)
    if (parsed := parse_literal(text)) is None:
        raise ValueError(f"{text[:60]!r} is not the JSON of a list or an object")
    return parsed


def _text(cell: Any, what: str) -> str:
    if _are_parts(cell):
        return "".join(_text_of_part(part, what) for part in cell)
    if isinstance(cell, list | tuple | dict):
        raise ValueError(f"{what} holds a list or an object, where text is needed")
    return as_text(cell)


def _text_of_part(part: dict[str, Any], what: str) -> str:
    """LLaMA-Factory keeps any part's content under `value`, even a picture's path."""
    is_text = part["type"] == "text"
    if isinstance(text := part.get("text", part.get("value") if is_text else None), str):
        return text
    if is_text:
        raise ValueError(f"{what} has a text part with nothing under 'text'")
    raise ValueError(f"{what} has a part of type {part['type']!r}, and only text can be read")


def _are_parts(cell: Any) -> bool:
    return isinstance(cell, list) and all(isinstance(p, dict) and "type" in p for p in cell)


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
