"""What `init` takes a file to be for: its task, its target, its text and its pictures."""

import re
from collections.abc import Iterable

import numpy as np

from jaxtrain.config.reading import ReadOptions
from jaxtrain.config.schema import DataConfig
from jaxtrain.data.encoders.base import find_column
from jaxtrain.data.encoders.columns import (
    TAG_NAMES,
    WORD_NAMES,
    all_named,
    first_named,
    free_text,
    named_text,
    not_ids,
    of_kind,
    profile,
    with_query,
)
from jaxtrain.data.encoders.embedding import is_for_embedding
from jaxtrain.data.encoders.fit_labels import (
    count_labels,
    has_a_class_a_row,
    looks_continuous,
    may_be_quantity,
)
from jaxtrain.data.encoders.labels import holds_lists, likely_separator, list_labels, lists
from jaxtrain.data.encoders.turns import chat_columns, find_form, judged_columns
from jaxtrain.data.sources.base import Source
from jaxtrain.data.sources.files import File
from jaxtrain.data.sources.pictures import SUFFIXES
from jaxtrain.data.sources.plain_text import ENTITY_TAG
from jaxtrain.data.sources.table import READERS
from jaxtrain.data.splits import read, spread
from jaxtrain.errors import UserError
from jaxtrain.tasks.question_answering import answer_column
from jaxtrain.tasks.seq2seq import sample_of
from jaxtrain.tasks.speech_recognition import SpeechRecognition
from jaxtrain.tasks.text_metrics import is_latin

TARGET_NAMES = [
    "label", "labels", "target", "class", "category", "sentiment", "species", "outcome",
    "survived", "churn", "diagnosis", "y", "score", "rating", "price", "saleprice",
]  # fmt: skip
_ANSWERS = "answers", "answers.text"
_ROWS_SAMPLED = 2000


def likely_task(source: Source, targets: list[str], data: DataConfig) -> str | None:
    """None for a label or a quantity for each row."""
    words, inputs = first_named(source, WORD_NAMES), data.inputs
    if source.layout == "text":
        return "causal_lm"
    has_words = words and _is_listed(source, words)
    if has_words and _is_listed(source, (targets or [tag_column(source)])[0]):
        return "token_classification"
    if any(_holds_entity_tags(source, name) for name in targets or _named_for_tags(source)):
        return "token_classification"
    if source.layout not in ("table", "images") or data.labels or data.label_separator:
        return None
    if of_kind(source, inputs or source.columns, "audio"):
        return "speech_recognition" if _has_transcripts(source, targets) else None
    if source.layout != "table":
        return None
    if _is_rewritten(source, targets):
        return "seq2seq"
    if _asks_questions(source) and {*targets} <= {answer_column(source), *_ANSWERS}:
        return "question_answering"
    if (judged := judged_columns(source)) and targets in ([], judged):
        return "preference"
    if not targets and is_for_embedding(source):
        return "embedding"
    if len(targets) == 2 and all(_is_written(source, name) for name in targets):
        return "preference"
    if targets:
        is_written = len(targets) == 1 and _is_written(source, targets[0])
        return "causal_lm" if is_written else None
    chats, form = chat_columns(source), find_form(source)
    if inputs and set(inputs) <= set(chats):
        return "causal_lm"
    is_labelled = first_named(source, TARGET_NAMES[:3])
    if form and (chats or form.prompt[0].casefold() in ("prompt", "instruction")):
        return "causal_lm"
    if form and not is_labelled and _is_written(source, form.answer, as_answer=True):
        return "causal_lm"
    roles = role_columns(source, data)
    useful = not_ids(name for name in source.columns if name not in roles)
    is_one_text = len(useful) == 1 and (named_text(source, useful) or free_text(source, useful))
    return "causal_lm" if is_one_text else None


def role_columns(source: Source, data: DataConfig) -> list[str]:
    """Those that group or weigh the rows, and so are neither the target nor inputs."""
    named = {"data.group": data.group, "data.weight": data.weight}
    return [find_column(source, name, key) for key, name in named.items() if name]


def _asks_questions(source: Source) -> bool:
    """Whether answers are found in a context, rather than written."""
    answers = source.find("answers.text") or answer_column(source)
    context = source.find("context")
    if not (answers and context and source.find("question")):
        return "paragraphs" in source.columns
    if source.columns[answers] != "text" or source.about(answers).is_nested:
        return True
    first = next(read(source, [answers], 1)).texts(answers)[0]
    if source.find("answer_start") or "answer_start" in first:
        return True
    return all(
        answer.strip() in text
        for rows in read(source, [answers, context])
        for answer, text in zip(rows.texts(answers), rows.texts(context), strict=True)
    )


def _is_written(source: Source, column: str, as_answer: bool = False) -> bool:
    """Whether a column holds text to write, rather than classes or quantities."""
    if column in chat_columns(source):
        return True
    kind = source.columns[column]
    if kind not in ("text", "number") or holds_lists(source, column):
        return False
    others = [name for name in source.columns if name != column]
    if not (free_text(source, others) or (as_answer and of_kind(source, others, "text"))):
        return False
    counts = count_labels(source, column)
    if not as_answer and likely_separator(list(counts)):
        return False
    if kind == "number" or looks_continuous(list_labels(counts), counts):
        return as_answer and len(counts) > 10
    is_varied = has_a_class_a_row(counts) or (as_answer and len(counts) > 50)
    return is_varied or bool(free_text(source, [column]))


def _has_transcripts(source: Source, targets: list[str]) -> bool:
    names = SpeechRecognition.target_names[:-1]
    if not targets:
        return bool(first_named(source, names) and not first_named(source, TARGET_NAMES[:5]))
    if targets[0] in all_named(source, names):
        return True
    is_of_folders = source.layout == "images" and targets == ["label"]
    return not is_of_folders and bool(free_text(source, targets))


def _is_rewritten(source: Source, targets: list[str]) -> bool:
    """Whether the target is a summary or a translation, in a script that T5 can write."""
    named = first_named(source, ["summary", "highlights", "translation", "target_text", "tgt"])
    if not named or targets not in ([], [named]) or source.columns[named] != "text":
        return False
    if source.about(named).is_nested or (not targets and first_named(source, TARGET_NAMES)):
        return False
    return _is_written(source, named) and is_latin(sample_of(source, named))


def main_text(
    source: Source, columns: list[str], numbers: list[str], is_asked: bool = False
) -> list[str]:
    """The text to learn from. Unless one `is_asked` for, it must say more than the table does."""
    if named := named_text(source, columns):
        return with_query(source, columns, named)
    sample = spread(source, _ROWS_SAMPLED)
    profiles = profile(sample, of_kind(source, columns, "text"), [])
    texts = [p for p in profiles if p.is_free_text]
    if not is_asked and len(numbers) + sum(not p.flaw() for p in profiles) >= 2:
        texts = [p for p in texts if p.filled >= len(sample) / 2 and _has_more_letters(p.counts)]
        texts = [p for p in texts if p.words >= 10 or len(numbers) < 2]  # Not a name or address.
    return with_query(source, columns, [p.name for p in texts[:2]])


def _has_more_letters(cells: Iterable[str]) -> bool:
    """Than digits, unlike `1887.05.12 - 1893.10.30 (Death)`."""
    return sum(c.isalpha() - c.isdigit() for cell in cells for c in cell[:200]) > 0


def _is_flag(source: Source, target: str) -> bool:
    if source.columns[target] != "number":
        return not _holds_quantity(source, target)  # yes and no, or true and false
    filled = (np.nan_to_num(rows.numbers(target)) for rows in read(source, [target]))
    return all(np.isin(values, (0, 1)).all() for values in filled)


def _is_listed(source: Source, column: str) -> bool:
    return source.columns[column] == "array" or holds_lists(source, column)


def _named_for_tags(source: Source) -> list[str]:
    return [name for name in source.columns if re.search("tag|label", name, re.IGNORECASE)]


def has_tags(table: Source, named: list[str]) -> bool:
    """Whether words that have a row each are to be tagged, and not scored or read in context."""
    targets = all_named(table, named) or _named_for_tags(table)
    has_context = free_text(table, [*table.columns])
    return bool(targets) and not (has_context or _holds_quantity(table, targets[0]))


def _holds_entity_tags(source: Source, column: str) -> bool:
    if not holds_lists(source, column):
        return False
    rows = lists(next(read(source, [column], 200)), column, literals=True)
    tags = {tag for row in rows for tag in row}
    return len(tags) > 1 and "O" in tags and all(map(ENTITY_TAG.fullmatch, tags))


def tag_column(source: Source) -> str:
    listed = [name for name in source.columns if _is_listed(source, name)]
    tagged = [name for name in listed if _holds_entity_tags(source, name)]
    return first_named(source, TAG_NAMES) or (tagged or listed or [*source.columns])[-1]


def likely_target(source: Source, inputs: list[str]) -> str:
    if (named := first_named(source, TARGET_NAMES)) and named not in inputs:
        return named
    scalars = [n for n in of_kind(source, source.columns, "number", "text") if n not in inputs]
    profiles = profile(spread(source, _ROWS_SAMPLED), not_ids(scalars), [])
    names = [
        p.name
        for p in profiles
        if not (p.flaw() or p.is_date or source.about(p.name).is_nested)
        and (p.numeric or p.amounts or not has_a_class_a_row(p.counts))
    ]
    if not names or len(source.columns) < 2 or source.layout not in ("table", "images"):
        raise UserError(f"{source.name} has no column that looks like a target. Pass --target.")
    # The target is usually last, or else first; and words are likelier than numbers to be it.
    ends = [names[-1], names[0]]
    return (of_kind(source, ends, "text") or ends)[0]


def are_quantities(source: Source, targets: list[str], data: DataConfig) -> bool:
    if len(targets) > 1:
        return not all(_is_flag(source, name) for name in targets)
    return not (data.labels or data.label_separator) and _holds_quantity(source, targets[0])


def _holds_quantity(source: Source, target: str) -> bool:
    if source.columns[target] == "array":
        values = next(read(source, [target])).arrays(target)
        return not (np.isin(values, (0, 1)).all() or source.about(target).names)
    if source.columns[target] not in ("number", "text") or source.about(target).names:
        return False
    counts = count_labels(source, target)
    labels = list_labels(counts)
    never_repeats = len(labels) == counts.total() and any(type(each) is float for each in labels)
    is_continuous = never_repeats or looks_continuous(labels, counts)
    return is_continuous or may_be_quantity(labels, counts, target)


def folder_of_ids(source: Source) -> str | None:
    """A folder beside a table that holds a picture named after its first row."""
    if source.layout != "table" or not source.paths:
        return None
    table, found = source.paths[0], of_kind(source, source.columns, "image")
    stem = table.name.partition(".")[0]
    folders = [] if found else [stem, "images", f"{stem}_images"]
    # Found or not, train's folder is named, so that the run's other tables can share it.
    if re.search("label|train", stem, re.IGNORECASE) and not (found and stem == "train"):
        folders += ["train", "train_images"]
    if not (places := [table.parent / name for name in folders if (table.parent / name).is_dir()]):
        return None
    scalars = found or of_kind(source, source.columns, "number", "text")[:5]
    row = next(read(source, scalars, at_once=1))
    names = [row.texts(column)[0].strip() for column in scalars]
    names = [name for name in names if re.fullmatch(r"[\w.-]{1,50}", name)]
    for place in places:
        if any((place / (name + end)).is_file() for name in names for end in ("", *SUFFIXES)):
            return str(place)
    return None


def submitted_columns(source: Source) -> list[str]:
    """The targets that a sample submission beside the table asks for, if the table has them all."""
    if source.layout != "table" or not source.paths:
        return []
    for path in sorted(source.paths[0].parent.glob("*[sS]ubmission*")):
        if not path.is_file() or (file := File(path)).suffix not in READERS:
            continue
        try:
            first = next(READERS[file.suffix](file, ReadOptions(header=1)).blocks(), None)
        except UserError:  # It is only a hint.
            continue
        names = list(first.cells)[1:] if first else []  # The first is the id.
        if (wanted := not_ids(names)) and all(map(source.find, wanted)):
            return all_named(source, wanted)
    return []
