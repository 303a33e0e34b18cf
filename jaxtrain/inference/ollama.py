"""Ollama's Modelfile, for a GGUF file.

Ollama's templates are in Go's language, not Jinja. Ours is made from what the model's own writes
around the words of a few chats.
"""

import logging
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from jaxtrain.atomic import write_text
from jaxtrain.inference.signed import is_unedited, sign

logger = logging.getLogger(__name__)

Render = Callable[[Sequence[tuple[str, str]]], str | None]
"""From roles and words to a prompt; None if the template refuses them."""

_COMMENT = "# {}"
_USUAL_CONTEXT = 4096
_WORDS = "\ue000"
_SYSTEM, _USER, _ASSISTANT = (("system", _WORDS), ("user", _WORDS), ("assistant", _WORDS))


def write_modelfile(
    model: Path,
    render: Render,
    stops: Sequence[str],
    max_new_tokens: int | None = None,
    context: int = 0,
) -> None:
    """Beside `model`, under a longer name if the usual one is the user's or another model's."""
    lines = [f'FROM "./{model.name}"']
    if template := go_template(render):
        lines.append(f'TEMPLATE """{template}"""')
    else:
        logger.warning("The chat template does not translate. Add a TEMPLATE to the Modelfile.")
    lines += [f'PARAMETER stop """{stop}"""' for stop in stops if stop.strip()]
    # Unless told, Ollama samples, penalises repeats, and drops the start of a long prompt.
    decoding = {"temperature": 0, "repeat_penalty": 1}
    decoding |= {"num_predict": max_new_tokens} if max_new_tokens else {}
    decoding |= {"num_ctx": context} if context > _USUAL_CONTEXT else {}
    lines += [f"PARAMETER {name} {value}" for name, value in decoding.items()]
    usual, longer = model.with_name("Modelfile"), model.with_name(f"{model.stem}.Modelfile")
    for path in [longer] if _is_for_another(usual, model) else [usual, longer]:
        if not path.exists() or (path.is_file() and is_unedited(path.read_bytes(), _COMMENT)):
            write_text(path.absolute(), sign("\n".join(lines) + "\n", _COMMENT))
            logger.info("For Ollama: ollama create NAME -f %s", path)
            return
        logger.warning("%s is not as jaxtrain would have left it, so it is kept.", path)


def _is_for_another(modelfile: Path, model: Path) -> bool:
    named = modelfile.is_file() and re.match(rb'FROM "\./(.+)"', modelfile.read_bytes())
    other = model.parent / os.fsdecode(named[1]) if named else model
    return other != model and other.is_file()


def go_template(render: Render) -> str | None:
    """None unless the model's template writes the same things between turns throughout a chat."""

    def around(*turns: tuple[str, str]) -> list[str]:
        return (render(turns) or "").split(_WORDS)

    later = _ASSISTANT, _USER, _ASSISTANT, _USER
    pieces = around(_USER, *later)
    if len(pieces) != 6 or pieces[1:3] != pieces[3:5] or around(_USER) != pieces[::5]:
        return None
    opening, after_user, after_answer, _, _, asking = pieces
    # Some templates refuse a system turn, and some move it to the last question.
    with_system = around(_SYSTEM, _USER, *later)
    if len(with_system) != 7 or with_system[2:] != pieces[1:]:
        with_system = around(_SYSTEM, _USER)
        if len(with_system) != 3:
            with_system = [opening, "\n\n"]
    before_system, after_system = with_system[:2]
    return (
        _either(".System", f"{_text(before_system)}{{{{ .System }}}}{_text(after_system)}", opening)
        + "{{ range $i, $turn := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}"
        + '{{ if eq .Role "user" }}{{ .Content }}'
        + _either("$last", _text(asking), after_user)
        + '{{ else if eq .Role "assistant" }}{{ .Content }}'
        + _either("$last", "", after_answer)
        + "{{ end }}{{ end }}"
    )


def _either(condition: str, template: str, otherwise: str) -> str:
    return f"{{{{ if {condition} }}}}{template}{{{{ else }}}}{_text(otherwise)}{{{{ end }}}}"


def _text(text: str) -> str:
    """With Go's escapes for what would start an action, or end the Modelfile's quotes."""
    return re.sub(r'[{"\r]', lambda found: f'{{{{ "\\x{ord(found[0]):02x}" }}}}', text)
