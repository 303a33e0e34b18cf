"""What each column holds, and which are the target and the inputs if the config does not say."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice

import numpy as np

from jaxtrain.config.schema import Config
from jaxtrain.data.encoders.amounts import NumberFormat
from jaxtrain.data.encoders.base import find_column, is_row_of_numbers
from jaxtrain.data.encoders.dates import holds_dates
from jaxtrain.data.encoders.labels import distinct
from jaxtrain.data.encoders.quantities import Moments
from jaxtrain.data.sources.base import Chunk, Source
from jaxtrain.data.sources.media import AUDIO, ROWS_JUDGED, are_paths
from jaxtrain.data.splits import read, spread
from jaxtrain.errors import UserError

MOST_CATEGORIES = 100
_FEW = 20
_CELLS_COUNTED = 20_000
_ID_NAME = re.compile(r"(?i:(.*[\W_])?(id|idx|uuid|guid)|index|unnamed.*|)|.*[a-z](Id|ID)")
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
WORD_NAMES = ["tokens", "words", "token", "word"]
_ROWS_SAMPLED = 2000


@dataclass
class Profile:
    """What one column of train holds."""

    name: str
    numeric: bool
    is_typed: bool = True
    """Whether its text may be read as dates or as amounts."""
    decimal: str | None = None
    moments: Moments = field(default_factory=lambda: Moments(1))
    counts: Counter[str] = field(default_factory=Counter)
    """Its cells. Once there are very many, no new ones are added."""

    def add(self, rows: Chunk) -> None:
        if self.numeric:
            self.moments.add(rows.numbers(self.name)[:, None])
        may_be_id = is_id_name(self.name) or self.name.lower().endswith("id")
        if not self.numeric or may_be_id or self._may_be_date:
            texts, which = distinct(rows, self.name)
            for text, count in zip(texts, np.bincount(which).tolist(), strict=True):
                if text in self.counts or len(self.counts) < _CELLS_COUNTED:
                    self.counts[text] += count

    @property
    def filled(self) -> int:
        return self.counts.total() - self.counts[""]

    @property
    def variety(self) -> float:
        """1 if every cell is different; near 0 for a few categories."""
        return len(self.counts.keys() - {""}) / max(self.filled, 1)

    @property
    def words(self) -> float:
        """Words in an average cell."""
        total = sum(count * count_words(text) for text, count in self.counts.most_common(1000))
        return total / max(sum(n for text, n in self.counts.most_common(1000) if text), 1)

    @cached_property
    def is_date(self) -> bool:
        return self._may_be_date and holds_dates(self.counts)

    @property
    def _may_be_date(self) -> bool:
        """Only its name tells 20200304 from any other number."""
        return self.is_typed and (not self.numeric or "date" in self.name.lower())

    @cached_property
    def amounts(self) -> NumberFormat | None:
        if self.numeric or not self.is_typed or is_id_name(self.name):
            return None
        amounts = NumberFormat.of_amounts(self.counts, self.decimal)
        # Among a few values, `5+ rooms` is one more category. Among many it is a slip to correct.
        if amounts and len(self.counts) <= _FEW and not all(map(amounts.can_read, self.counts)):
            return None
        return amounts

    @property
    def is_worded(self) -> bool:
        """Whether it holds categories or text, and not numbers, dates or amounts."""
        return not (self.numeric or self.is_date or self.amounts)

    @property
    def is_free_text(self) -> bool:
        if not self.is_worded:
            return False
        many = len(self.counts) > MOST_CATEGORIES
        return self.words >= (3 if self.variety > 0.5 else 6 if many else 15)

    def is_tick_box(self, rows: int) -> bool:
        """Whether each cell is one and the same number, or is blank."""
        return self.numeric and not self.moments.varies[0] and 0 < self.moments.count[0] < rows

    def flaw(self) -> str | None:
        """Why the column is no use as a feature, if it is not."""
        if not (self.moments.varies[0] if self.numeric else len(self.counts) > 1):
            return "constant"
        if self.is_free_text:
            return "free text"
        is_named_date = self.numeric and self._may_be_date and not is_id_name(self.name)
        if self.is_date or self.amounts or is_named_date:
            return None
        unlabelled_id = self._numbers_the_rows if self.numeric else self.filled >= 20
        return "id" if self.variety > 0.9 and (is_id_name(self.name) or unlabelled_id) else None

    @property
    def _numbers_the_rows(self) -> bool:
        """Tells `passengerid` from `paid`: its whole numbers leave few gaps."""
        if self.filled < 10 or not all(text.isdecimal() for text in self.counts):
            return False
        numbers = [int(text) for text in self.counts]
        return max(numbers) - min(numbers) < 2 * self.filled


def profile(
    train: Source, columns: list[str], categorical: list[str], typed: bool = True
) -> list[Profile]:
    profiles = [
        Profile(name, False, is_typed=False)
        if name in categorical
        else Profile(name, train.columns[name] == "number", typed, train.options.decimal)
        for name in columns
    ]
    for rows in read(train, columns) if columns else ():
        for column in profiles:
            column.add(rows)
    return profiles


def is_id_name(name: str) -> bool:
    return bool(_ID_NAME.fullmatch(name))


def count_words(text: str) -> float:
    """An estimate. In scripts without spaces, two characters make a word."""
    return max(len(text.split()), sum(c >= "\u0e00" for c in text[:200]) / 2)


def all_named(source: Source, names: Iterable[str]) -> list[str]:
    """Those of these columns that the source has, as it spells them."""
    return [*filter(None, map(source.find, names))]


def first_named(source: Source, names: Iterable[str]) -> str | None:
    return next(filter(None, map(source.find, names)), None)


def first_group(
    source: Source, groups: Iterable[Sequence[str]], among: Collection[str]
) -> list[str]:
    """The first group of names whose columns are all `among` these; or none."""
    for names in groups:
        found = all_named(source, names)
        if len(found) == len(names) and all(name in among for name in found):
            return found
    return []


def of_kind(source: Source, names: Iterable[str], *kinds: str) -> list[str]:
    return [name for name in names if source.columns[name] in kinds]


def not_ids(names: Iterable[str]) -> list[str]:
    return [name for name in names if not is_id_name(name)]


def as_names(setting: str | list[str] | None) -> list[str]:
    """A setting that names one column, several or none."""
    return [setting] if isinstance(setting, str) else setting or []


def given_y(source: Source, *kinds: str) -> str | None:
    """The `y` of `(x, y)`, which comes before any column of a usual name; if it is of a kind."""
    return next((n for n in source.targets if not kinds or source.columns[n] in kinds), None)


def target_columns(
    config: Config, source: Source, usual: list[str] = TAG_NAMES[:2], *, required: bool = True
) -> list[str]:
    """Those in `data.target`, or else `y`, or the first that has a `usual` name."""
    target = config.data.target
    names = as_names(target)
    has_choice = source.layout in ("table", "conll", "images") and all(map(source.find, names))
    if target and (source.layout == "table" or "label" not in source.columns or has_choice):
        return [find_column(source, name, "data.target") for name in names]
    if (found := given_y(source) or first_named(source, usual)) or not required:
        return [found] if found else []
    if source.layout != "table":
        hint = "Set task: causal_lm" if source.layout == "text" else "Give labelled data"
        raise UserError(f"{source.name} has no labels, which {config.task} needs. {hint}.")
    return [find_column(source, "label", "data.target")]


def named_inputs(config: Config, source: Source, targets: list[str]) -> list[str]:
    """The columns in `data.inputs`. Sources other than tables and CoNLL leave no choice."""
    asked = config.data.inputs or []
    has_choice = source.layout == "conll" and len(asked) == 1 and source.find(asked[0])
    if source.layout != "table" and not has_choice:
        return [name for name in source.columns if name != "label"][:1]
    names = [find_column(source, name, "data.inputs") for name in asked]
    if leaked := set(names) & set(targets):
        raise UserError(f"The target {leaked.pop()!r} is also in data.inputs. Remove it there.")
    return list(dict.fromkeys(names))


def audio_columns(source: Source, candidates: list[str]) -> list[str]:
    """Those that hold audio, of which there must be one at least."""
    if found := of_kind(source, candidates, "audio"):
        return found
    if held := of_kind(source, source.columns, "audio"):
        raise UserError(f"This model reads audio, which is in {held[0]!r}. Name it in data.inputs.")
    texts = of_kind(source, candidates, "text")
    for rows in islice(read(source, texts, ROWS_JUDGED), bool(texts)):
        for column in texts:
            cells = [cell.strip() for cell in rows.texts(column)]
            odd = [i for i, cell in enumerate(cells) if cell and not are_paths(AUDIO, [cell])]
            if 0 < len(odd) < len(list(filter(None, cells))) / 2:
                raise UserError(
                    f"{rows.locate(odd[0])}: {column!r} holds {cells[odd[0]][:60]!r}, where other "
                    "rows name audio files. Correct or remove the row."
                )
    raise UserError(
        f"This model reads audio, but {source.name} names none that can be found. Give WAV, FLAC, "
        "MP3 or OGG files: a folder, a list of paths, or a table of paths. If the table's paths "
        "do not start from its own folder, set data.audio."
    )


def pixel_columns(source: Source, candidates: list[str]) -> list[str]:
    """The one text column that holds all of a row's pixels, or else the columns of numbers."""
    texts = of_kind(source, candidates, "text")
    rows = islice(read(source, texts, 1), bool(texts))
    spelled = [name for row in rows for name in texts if is_row_of_numbers(row.texts(name)[0])]
    return spelled[:1] or not_ids(of_kind(source, candidates, "number"))


def named_text(source: Source, candidates: list[str]) -> list[str]:
    """The text column, or pair, whose name is a usual one."""
    usual = [*PAIRS, *([name] for name in TEXT_NAMES)]
    return first_group(source, usual, among=of_kind(source, candidates, "text"))


def free_text(source: Source, candidates: list[str]) -> list[str]:
    """The columns that read like sentences."""
    profiles = profile(spread(source, _ROWS_SAMPLED), of_kind(source, candidates, "text"), [])
    return [column.name for column in profiles if column.is_free_text]


def with_query(source: Source, candidates: list[str], texts: list[str]) -> list[str]:
    """A passage is judged against its query, which is often too short to read like a sentence."""
    query, passage = source.find("query"), first_named(source, ["passage", "document"])
    if query in of_kind(source, candidates, "text") and {*texts} - {query} == {passage}:
        return [name for name in (query, passage) if name]
    return texts


def text_columns(source: Source, candidates: list[str], most: int = 2) -> list[str]:
    """The obvious text column or pair."""
    others = not_ids(of_kind(source, candidates, "text", "list"))
    others = [name for name in others if not source.about(name).is_nested] or others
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
