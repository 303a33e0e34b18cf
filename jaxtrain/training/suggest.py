"""The commented config that `jaxtrain init` and `jaxtrain.suggest` make for some data."""

import json
import logging
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from jaxtrain.config.draft import Draft, by_dotted_keys
from jaxtrain.config.load import load_config
from jaxtrain.config.schema import Config, DataConfig
from jaxtrain.config.yaml_text import parse_yaml
from jaxtrain.data.cache import Store
from jaxtrain.data.encoders.base import cells, find_column
from jaxtrain.data.encoders.columns import first_named, not_ids, of_kind, pixel_columns
from jaxtrain.data.encoders.embedding import EmbeddingInput
from jaxtrain.data.encoders.encoder import ModelNeeds
from jaxtrain.data.encoders.fit_labels import count_labels, has_a_class_a_row
from jaxtrain.data.encoders.labels import holds_lists, likely_separator
from jaxtrain.data.encoders.turns import Form
from jaxtrain.data.prepare import open_splits, prepare
from jaxtrain.data.recipe import choose_examples
from jaxtrain.data.sources import open_source
from jaxtrain.data.sources.base import Source
from jaxtrain.data.sources.word_rows import in_sentences
from jaxtrain.data.splits import read
from jaxtrain.errors import JaxtrainError, UserError, listing
from jaxtrain.hf.pretrained import Pretrained
from jaxtrain.loading.find import find_source
from jaxtrain.run_dir.folder import RunDir
from jaxtrain.run_dir.formats import ModelCard
from jaxtrain.tasks import TASKS
from jaxtrain.tasks.language_modelling import conversation_form
from jaxtrain.tasks.preference import preference_form
from jaxtrain.tasks.speech_recognition import check_english
from jaxtrain.training import suggest_task as guess
from jaxtrain.training.suggest_metrics import metric_advice

logger = logging.getLogger(__name__)

TEXT_MODEL = "distilbert/distilbert-base-uncased"
IMAGE_MODEL = "google/vit-base-patch16-224"
SEQ2SEQ_MODEL = "google/flan-t5-small"
AUDIO_MODEL = "openai/whisper-tiny"
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOOL_MODEL = "Qwen/Qwen2.5-0.5B-Instruct"
PROSE_MODEL = "distilbert/distilgpt2"
EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_ANY_MODEL = "any supported model on the hub"
_PICTURE_SHAPES = {
    **{side**2: [side, side, 1] for side in (28, 32, 48, 64, 96)},
    **{3 * side**2: [side, side, 3] for side in (28, 32)},
}
_LEFT_OUT = "Left out: "

Target = str | Sequence[str] | None


class _NamedModel:
    """The model that the user's settings name, if they name one."""

    def __init__(self, overrides: Mapping[str, Any]) -> None:
        def text(key: str) -> str | None:
            value = overrides.get(key)  # YAML reads a short hash of digits alone as a number.
            return str(value) if isinstance(value, str | int | float) else None

        self.built_in, self.pretrained = text("model.name"), text("model.pretrained")
        self._revision = text("model.revision")

    @cached_property
    def opened(self) -> Pretrained | None:
        """None for a run, or a model that is not at hand yet: `train` explains what it cannot open.

        Each opening asks the hub for its newest commit.
        """
        with suppress(JaxtrainError):
            return Pretrained.open(self.pretrained, self._revision) if self.pretrained else None
        return None

    def is_t5(self) -> bool:
        if (name := self.pretrained) is None:
            return False
        with suppress(JaxtrainError):
            return ModelCard.read(RunDir(Path(name).expanduser()).saved_model()).task == "seq2seq"
        if re.search(r"\bt5\b", name, re.IGNORECASE):  # It need not be at hand yet.
            return True
        return self.opened is not None and self.opened.family.name == "T5"

    def reads_text(self) -> bool:
        if self.opened:
            return self.opened.family.modality == "text"
        return self.built_in in ("lstm", "gpt")


def suggest_config(
    data: str, target: str | None, output: str, overrides: Mapping[str, Any] = {}
) -> str:
    """A config for `data` that trains well as it stands, and says what is worth changing."""
    try:
        draft = _draft(data, data, target, output, overrides)
    except UserError as error:
        flags = [f"--set {shlex.quote(f'{k}={v}')}" for k, v in _advised(error).items()]
        if flags:
            raise UserError(f"{error}\nWith init, write: {' '.join(flags)}") from None
        raise
    for note in draft.notes:
        if note.startswith(_LEFT_OUT):
            logger.info("%s", note)
    draft.notes[:0] = [
        "Train with: jaxtrain train --config THIS_FILE",
        "On Colab, keep the run on Drive: checkpoint: {mirror: /content/drive/MyDrive/RUN}",
    ]
    return draft.text()


def suggest_tree(
    name: str | None, data: object, target: Target, output: str, settings: Mapping[str, Any]
) -> dict[str, Any]:
    """The same as a dict, in Python's terms. Data that has no `name` is left out of it."""
    shown = "DATA" if name is None else name
    try:
        draft = _draft(shown, data, target, output, _as_yaml_holds(settings))
    except UserError as error:
        message = str(error).replace("--target", "`target`")
        if advised := {k: parse_yaml(v, k) for k, v in _advised(error).items()}:
            message += f"\nWith suggest, write: settings={advised}"
        raise UserError(message) from None
    if name is None:
        del draft.entries["data.train"]
        draft.notes.insert(0, "Pass the data again: jaxtrain.train(config, train=DATA)")
    logger.info("%s", draft.text())
    return parse_yaml(draft.text(), "The config")


def _as_yaml_holds(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Paths become text, tuples lists, and NumPy's numbers Python's."""

    def plain(value: Any) -> Any:
        if isinstance(value, np.generic | np.ndarray):
            return value.tolist()
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        raise UserError(
            f"settings: a config cannot hold a {type(value).__name__}. Use plain values."
        )

    return json.loads(json.dumps(dict(settings), default=plain))


def _advised(error: UserError) -> dict[str, str]:
    """The settings that a message tells the user to make."""
    advice = re.findall(r"(?:[Ss]et|and) (data\.\w+|task)(?:: (\[.*?\]|\w+))?", str(error))
    return {key: value or "VALUE" for key, value in reversed(dict(advice[::-1]).items())}


def _draft(
    name: str, data: object, target: Target, output: str, overrides: Mapping[str, Any]
) -> Draft:
    draft, overrides = Draft(), by_dotted_keys(overrides)
    draft.set("output", output, "the run folder; run the same command again to continue")
    draft.set("data.train", name)
    given = {key: value for key, value in overrides.items() if key.startswith(("data.", "task"))}
    # The draft will have a share for validation, and `data.group` is refused without a split.
    split = {} if given.get("data.folds") else {"validation": 0.2}
    asked = load_config(
        {"output": output, "model": {"name": "mlp"}, "data": {"train": name, **split}}, given
    )
    source = _open(draft, overrides.get("data.train", data), asked.data)
    named = _target_names(source, asked.data.target if target is None else target)
    source = source.with_targets(named)
    if overrides.get("task") == "token_classification":
        source = in_sentences(source)
    elif "task" not in overrides and (sentences := in_sentences(source)) is not source:
        # A few repeated ids are enough when the task is given, but not for a guess.
        is_by_word = guess.has_tags(source, named) and len(sentences) < 2 * len(source) / 3
        source = sentences if is_by_word else source
    targets = list(dict.fromkeys(find_column(source, name, "--target") for name in named))
    asked, model = _with_columns(asked, source, targets), _NamedModel(overrides)
    is_t5 = "task" not in overrides and model.is_t5()
    implied = "seq2seq" if is_t5 else "regression" if asked.data.target_transform else None
    if task := overrides.get("task", implied) or guess.likely_task(source, targets, asked.data):
        draft.set("task", task)
    if task in (None, "classification", "regression", "custom"):
        _supervised(draft, source, asked.data, targets, model)
    else:
        _for_text_task(draft, source, asked.model_copy(update={"task": task}), targets)
    if TASKS[draft.entries["task"][0]].averages:
        share, comment = draft.entries["data.validation"]
        draft.set("data.validation", share, f"{comment}; or in its place, folds: 5")
    draft.override(overrides)
    config = load_config(parse_yaml(draft.text(), "The config"))
    # The suggested length suits the suggested model, and the user's may have fewer positions.
    length = None if "data.max_length" in overrides else config.data.max_length
    if length and model.opened and (limit := model.opened.max_positions) and limit < length:
        draft.set("data.max_length", limit, "all the positions that this model has")
    left_out, advice = _try_out(config, source)
    draft.notes += advice
    if left_out:
        draft.notes.append(_LEFT_OUT + listing([f"{n} ({why})" for n, why in left_out.items()]))
    if "free text" in left_out.values():
        draft.notes[-1] += ". For a model that reads text too, give init data.inputs with --set."
    return draft


def _open(draft: Draft, given: object, data: DataConfig) -> Source:
    source = open_source(given, data, key="DATA")
    is_found = data.images or of_kind(source, source.columns, "audio")
    if images := not is_found and guess.folder_of_ids(source):
        draft.set("data.images", images, "where the table's ids name pictures")
        source = open_source(given, data.model_copy(update={"images": images}), key="DATA")
    share = 0.1 if len(source) >= 2000 else 0.2
    draft.set("data.validation", share, "a share of train, or another file")
    return source


def _target_names(source: Source, target: Target) -> list[str]:
    if target is None or not str(target):  # y keeps its names, unless x has them too.
        is_named = source.targets and source.y_names and not any(map(source.find, source.y_names))
        return [*(source.y_names if is_named else source.targets)]
    if isinstance(target, str):
        return [target] if source.find(target) else [name.strip() for name in target.split(",")]
    return [str(name) for name in np.atleast_1d(target)]  # Columns may be numbered.


def _with_columns(asked: Config, source: Source, targets: list[str]) -> Config:
    """With the target and the inputs as the source spells them, for the tasks to read."""
    inputs = [find_column(source, name, "data.inputs") for name in asked.data.inputs or ()]
    columns = {"target": _one_or_list(targets) or asked.data.target, "inputs": inputs}
    return asked.model_copy(update={"data": asked.data.model_copy(update=columns)})


def _one_or_list(names: list[str]) -> str | list[str]:
    return names[0] if len(names) == 1 else names


def _for_text_task(draft: Draft, source: Source, asked: Config, targets: list[str]) -> None:
    """Settles its columns and the model. `asked` has the user's data settings."""
    task, inputs = asked.task, asked.data.inputs or []
    if task == "causal_lm":
        if targets:
            draft.set("data.target", asked.data.target, "the answer")
        _language_model(draft, source, conversation_form(asked, source, inputs))
    elif task == "preference":
        if targets:
            draft.set("data.target", targets, "the better answer, and the worse")
        _language_model(draft, source, preference_form(asked, source, inputs)[0])
        draft.set("training.epochs", 1)
        draft.set("training.beta", 0.1, "higher keeps the model nearer to where it started")
        draft.set("optimizer.learning_rate", 5e-5, "for LoRA; without it, about 1e-6")
    elif task == "question_answering":
        _text_model(draft, source)
        draft.set("data.max_length", 384, "a longer context is read in overlapping windows")
        draft.set("training.epochs", 2)
        if targets:
            draft.set("data.target", targets[0])
    elif task == "embedding":
        _embedding_model(draft, source, EmbeddingInput.of(asked.data, source, inputs))
    elif task in ("seq2seq", "speech_recognition"):
        _encoder_decoder(draft, source, asked)
    elif task == "token_classification":
        draft.set(
            "data.target", (targets or [guess.tag_column(source)])[0], "one tag for each word"
        )
        _text_model(draft, source)
    else:
        _text_model(draft, source)


def _try_out(config: Config, source: Source) -> tuple[dict[str, str], list[str]]:
    """Refuses what `train` would, short of downloading a model.

    Returns the columns left out, and advice on metrics.
    """
    task, given = TASKS[config.task], {"train": source}
    task.check(config, None)
    roles = guess.role_columns(source, config.data)
    if config.model.name:
        data = prepare(config, task, find_source(config, None).needs(), given)
        left_out = {name: why for name, why in data.encoder.left_out.items() if name not in roles}
        assert data.train.source is not None
        task.check_target(config, data.encoder.target)
        return left_out, metric_advice(config, data.encoder.target, data.train.source)
    sources, share = open_splits(config, task, given)
    with Store() as store:
        chosen = choose_examples(config, task, ModelNeeds("anything"), sources, share, store)
    for warning in chosen.labels.warnings() if chosen.labels else ():
        logger.warning("%s", warning)
    whole, targets = sources["train"], chosen.targets
    target = task.fit_scale(config, chosen.sources["train"], targets) or chosen.labels
    task.check_target(config, target)
    files = of_kind(whole, whole.columns, "image", "audio")
    used = task.read_through(config, whole, targets) or files
    unused = [name for name in whole.columns if name not in (*used, *targets, *roles)]
    left_out = dict.fromkeys(unused, "not used") if used and whole.layout == "table" else {}
    return left_out, metric_advice(config, target, chosen.sources["train"])


def _encoder_decoder(draft: Draft, source: Source, asked: Config) -> None:
    targets = TASKS[asked.task].target_columns(asked, source)
    draft.set("data.target", targets[0], "the text to write")
    draft.set("data.inputs", TASKS[asked.task].read_through(asked, source, targets))
    if asked.task == "speech_recognition":
        draft.set("model.pretrained", AUDIO_MODEL, "or a larger Whisper")
        column = first_named(source, ["locale", "language", "lang"])
        named = list(count_labels(source, column)) if column else []
        if len(named) == 1:  # As in Common Voice, where it may have a region.
            draft.set("data.language", re.split("[-_]", named[0])[0], f"from the column {column}")
        elif not asked.data.language:
            check_english(source, targets[0])
            draft.notes.append("If the clips are not in English, set data.language.")
        draft.set("training.monitor", "wer")
        draft.set("optimizer.learning_rate", 3e-5, "about 1e-5 for a larger Whisper")
    else:
        draft.set("model.pretrained", SEQ2SEQ_MODEL, "or a larger T5")
        if targets[0].casefold() in ("summary", "highlights"):
            draft.set("data.prefix", "summarize: ", "put before each input")
        draft.set("data.max_length", 512, "tokens kept of each input")
        draft.set("data.max_target_length", 128, "and of each target")
        draft.set("optimizer.learning_rate", 3e-4)
    draft.set("optimizer.warmup", 0.06, "the share of the run in which the rate rises")
    draft.set("training.epochs", _epochs(source, 8, steps=300, least=2, most=10))
    draft.set("training.batch_size", 8)


def _language_model(draft: Draft, source: Source, form: Form | None) -> None:
    if form is None:
        _fine_tuned(draft, PROSE_MODEL)
    if source.layout == "text":
        # A piece of plain text is some tens of thousands of characters.
        length = 256 if len(source) > 1 else 64
        draft.set("data.max_length", length, "the text is cut into blocks of this many tokens")
    elif form is None:
        draft.set("data.max_length", 1024, "tokens kept of each text")
        texts = of_kind(source, source.columns, "text")
        first = " ".join(next(read(source, texts, 1)).texts(name)[0] for name in texts)
        if mark := re.search(r"<\|\w+\|>|\[INST\]|<start_of_turn>", first):
            draft.notes.append(
                f"The texts hold {mark[0]}. Set model.pretrained to the model whose token that is."
            )
            logger.warning("%s", draft.notes[-1])
    else:
        sizes, has_tools = [], False
        for chat in (chat for rows in read(source, form.columns) for chat in form.read(rows)):
            has_tools |= bool(chat.tools) or any("tool_calls" in turn for turn in chat.turns)
            characters = sum(len(turn["content"]) + 40 for turn in chat.turns)
            sizes.append(characters + len(repr(chat.tools)))
        if has_tools:
            draft.set("model.pretrained", TOOL_MODEL, "or another whose template writes tool calls")
        else:
            draft.set("model.pretrained", CHAT_MODEL, _ANY_MODEL)
        draft.set("model.lora", {"rank": 16, "alpha": 32}, "remove to train every weight")
        tokens = int(np.percentile(sizes, 90) / 3)  # About three characters make a token.
        length = int(np.clip(1 << tokens.bit_length(), 1024, 8192))
        why = "raised to fit the longer rows, which takes more memory; " * (length > 1024)
        draft.set("data.max_length", length, f"{why}a row whose answer does not fit is dropped")
    draft.set("training.epochs", 3)
    draft.set("training.batch_size", 8)


def _supervised(
    draft: Draft, source: Source, data: DataConfig, given: list[str], model: _NamedModel
) -> None:
    """A label or a quantity for each row."""
    inputs, roles = data.inputs or [], guess.role_columns(source, data)
    targets = given or guess.submitted_columns(source)
    targets = targets or [guess.likely_target(source, inputs + roles)]
    is_quantity = guess.are_quantities(source, targets, data)
    if "task" not in draft.entries and is_quantity:
        draft.set("task", "regression", "the target looks like a quantity")
    elif "task" not in draft.entries:
        draft.set("task", "classification", "or regression, if the target is a quantity")
    if source.layout == "table" or targets != ["label"]:
        sure = given or targets[0].casefold() in guess.TARGET_NAMES[:3]
        draft.set("data.target", _one_or_list(targets), "" if sure else "a guess: check it")
    is_one_text = len(targets) == 1 and source.columns[targets[0]] == "text"
    is_plain = is_one_text and not holds_lists(source, targets[0])
    if is_plain and draft.entries["task"][0] == "classification" and not data.label_separator:
        counts = count_labels(source, targets[0])
        if found := likely_separator(list(counts)):
            why = "a guess: remove it if each cell is one class"
            draft.set("data.label_separator", found[0], why)
            logger.info("%r looks like several labels, so data.label_separator is set.", found[1])
        elif has_a_class_a_row(counts) and not data.labels:
            raise UserError(
                f"{source.name}: {targets[0]!r} is different in nearly every row, so it holds no "
                "classes. Name the column to predict with --target."
            )
    others = inputs or [name for name in source.columns if name not in targets + roles]
    if of_kind(source, others, "image"):
        _frozen_model(draft, source, IMAGE_MODEL, _ANY_MODEL)
    elif of_kind(source, others, "audio"):
        _frozen_model(draft, source, AUDIO_MODEL, "or a larger Whisper")
    elif arrays := of_kind(source, others, "array"):
        rank = next(read(source, arrays, at_once=1)).arrays(arrays[0]).ndim - 1
        _fresh_model(draft, source, "cnn" if rank == 3 else "mlp")
    elif data.shape:
        _fresh_model(draft, source, "cnn")
    elif shape := _picture_shape(source, pixel_columns(source, others)):
        draft.set("data.shape", shape, "each row holds a picture's pixels")
        _fresh_model(draft, source, "cnn")
    elif model.built_in == "mlp":
        _fresh_model(draft, source, "mlp")
    else:
        reads_text, numbers = model.reads_text(), not_ids(of_kind(source, others, "number"))
        if texts := guess.main_text(source, others, numbers, is_asked=reads_text or bool(inputs)):
            draft.set("data.inputs", texts, "a text or a pair; or add columns, to be read by name")
        if texts or (reads_text and model.pretrained):
            _text_model(draft, source)
        else:
            _fresh_model(draft, source, "mlp")


def _picture_shape(source: Source, pixels: list[str]) -> list[int] | None:
    if pixels and source.columns[pixels[0]] == "text":
        return _PICTURE_SHAPES.get(cells(next(read(source, pixels, 1)), pixels).size)
    return _PICTURE_SHAPES.get(len(pixels)) if pixels and "pix" in pixels[0].casefold() else None


def _fine_tuned(draft: Draft, name: str) -> None:
    draft.set("model.pretrained", name, _ANY_MODEL)
    draft.set("model.attention_dropout", 0, "lets a fused attention kernel train it")


def _text_model(draft: Draft, source: Source) -> None:
    _fine_tuned(draft, TEXT_MODEL)
    draft.set("data.max_length", 256, "tokens kept of each text; up to 512")
    draft.set("optimizer.learning_rate", 5e-5)
    draft.set("optimizer.warmup", 0.06, "the share of the run in which the rate rises")
    draft.set("training.epochs", _epochs(source, 16, steps=300, least=2, most=10))
    draft.set("training.batch_size", 16)


def _embedding_model(draft: Draft, source: Source, inputs: EmbeddingInput) -> None:
    roles = "a pair" if inputs.score else "an anchor, its positive and any negatives"
    draft.set("data.inputs", inputs.columns, roles)
    if inputs.score:
        draft.set("data.target", inputs.score, "higher means more alike, on any scale")
    _fine_tuned(draft, EMBEDDING_MODEL)
    draft.set("optimizer.learning_rate", 2e-5)
    draft.set("optimizer.warmup", 0.1, "the share of the run in which the rate rises")
    size, why = (16, "") if inputs.score else (64, "the batch's other rows are the negatives")
    draft.set("training.epochs", _epochs(source, size, steps=300, least=1, most=4))
    draft.set("training.batch_size", size, why)
    draft.set("training.monitor", "spearman" if inputs.score else "mrr")


def _frozen_model(draft: Draft, source: Source, name: str, others: str) -> None:
    draft.set("model.pretrained", name, others)
    draft.set("model.freeze", "backbone", "trains only the head; remove to fine-tune it all")
    # The backbone runs once, so the head's epochs cost next to nothing.
    epochs = _epochs(source, 16, steps=10_000, least=30, most=500)
    draft.set("training.epochs", epochs, "at most; the best model is kept")
    draft.set("training.batch_size", 16)
    stopping = {"patience": max(epochs // 20, 5), "min_delta": 0.001}
    draft.set("training.early_stopping", stopping, "epochs without a better validation score")


def _fresh_model(draft: Draft, source: Source, name: str) -> None:
    batch_size = 16 if len(source) < 2000 else 128
    draft.set("model.name", name)
    draft.set("model.dropout", 0.1)
    epochs = _epochs(source, batch_size, steps=3000, least=20, most=200)
    draft.set("training.epochs", epochs, "at most; the best model is kept")
    draft.set("training.batch_size", batch_size)
    patience = {"patience": max(epochs // 10, 5)}
    draft.set("training.early_stopping", patience, "epochs without a better validation score")


def _epochs(source: Source, batch_size: int, steps: int, least: int, most: int) -> int:
    """Enough passes over a small set to make about `steps` updates."""
    return int(np.clip(round(steps * batch_size / len(source)), least, most))
