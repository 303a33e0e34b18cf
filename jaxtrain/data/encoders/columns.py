"""Which columns are the target and the inputs, when the config leaves that open."""

from jaxtrain.config.schema import Config
from jaxtrain.data.encoders.base import find_column
from jaxtrain.data.encoders.table import is_id_name, profile
from jaxtrain.data.source import Source
from jaxtrain.data.splits import spread
from jaxtrain.errors import UserError

PAIRS = [
    ("sentence1", "sentence2"),
    ("sentence_1", "sentence_2"),
    ("sentence_a", "sentence_b"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("question", "passage"),
    ("text1", "text2"),
    ("text_1", "text_2"),
    ("text_a", "text_b"),
]
TEXT_NAMES = ["text", "sentence", "review", "content", "comment", "message", "tweet", "document"]
TAG_NAMES = ["label", "labels", "ner_tags", "tags"]
_ROWS_SAMPLED = 2000


def first_named(source: Source, names: list[str]) -> str | None:
    return next(filter(None, map(source.find, names)), None)


def of_kind(source: Source, names: list[str], *kinds: str) -> list[str]:
    return [name for name in names if source.columns[name] in kinds]


def target_columns(config: Config, source: Source) -> list[str]:
    """None for a language model, whose targets are its own tokens, or where they are optional."""
    target = config.data.target
    if config.task.endswith("_lm"):
        return []
    if target and (source.layout == "table" or "label" not in source.columns):
        names = [target] if isinstance(target, str) else target
        return [find_column(source, name, "data.target") for name in names]
    found = first_named(
        source, TAG_NAMES if config.task == "token_classification" else TAG_NAMES[:2]
    )
    if found or config.task == "custom":
        return [found] if found else []
    if source.layout != "table":
        hint = "Set task: causal_lm" if source.layout == "text" else "Give labelled data"
        raise UserError(f"{source.name} has no labels, which {config.task} needs. {hint}.")
    return [find_column(source, "label", "data.target")]


def named_inputs(config: Config, source: Source, targets: list[str]) -> list[str]:
    """The columns in `data.inputs`. Sources other than tables leave no choice."""
    if source.layout != "table":
        return [name for name in source.columns if name != "label"][:1]
    names = [find_column(source, name, "data.inputs") for name in config.data.inputs or []]
    if leaked := set(names) & set(targets):
        raise UserError(f"The target {leaked.pop()!r} is also in data.inputs. Remove it there.")
    return list(dict.fromkeys(names))


def named_text(source: Source, candidates: list[str]) -> list[str]:
    """The text column, or pair, whose name is a usual one."""
    texts = of_kind(source, candidates, "text")
    for names in [*PAIRS, *((name,) for name in TEXT_NAMES)]:
        found = [column for column in map(source.find, names) if column in texts]
        if len(found) == len(names):
            return [column for column in found if column]
    return []


def free_text(source: Source, candidates: list[str]) -> list[str]:
    """The columns that read like sentences."""
    profiles = profile(spread(source, _ROWS_SAMPLED), of_kind(source, candidates, "text"), [])
    return [column.name for column in profiles if column.is_free_text]


def text_columns(source: Source, candidates: list[str], most: int = 2) -> list[str]:
    """The obvious text column or pair."""
    others = [name for name in of_kind(source, candidates, "text", "list") if not is_id_name(name)]
    found = named_text(source, candidates) or free_text(source, candidates) or others
    if not found:
        raise UserError(
            f"This model reads text, but {source.name} has no text column. Name one in "
            "data.inputs, or set model.name: mlp for a table of numbers."
        )
    if len(found) > most:
        raise UserError(
            f"{source.name} has several text columns: {', '.join(found)}. Choose with data.inputs."
        )
    return found
