"""The settings by which transformers reads texts, and writes answers, as a run did.

They are worked out from a saved folder alone, so a model that was saved without them can be given
them when it is exported.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxtrain.config.schema import GenerationConfig
from jaxtrain.data.encoders.conversation import ConversationInput
from jaxtrain.data.encoders.encoder import Encoder
from jaxtrain.data.encoders.language import layout_template
from jaxtrain.data.encoders.quantities import ScaledTarget
from jaxtrain.data.encoders.subwords import TokenInput
from jaxtrain.data.encoders.text import FieldsInput, PrefixedInput, SentenceInput
from jaxtrain.hf import files
from jaxtrain.hf.adapter import MODEL_CONFIG
from jaxtrain.hf.families import family_of
from jaxtrain.hf.pretrained import Pretrained
from jaxtrain.hf.settings import without
from jaxtrain.run_dir.formats import ModelCard
from jaxtrain.tasks import TASKS

File = tuple[str, dict[str, Any] | str]

_OF_THE_VOCABULARY = (
    "bos_token_id", "pad_token_id", "decoder_start_token_id", "is_multilingual", "lang_to_id",
    "task_to_id", "no_timestamps_token_id", "prev_sot_token_id", "alignment_heads",
    "max_initial_timestamp_index",
)  # fmt: skip
"""What is kept of a generation_config.json. The rest chooses among tokens, as the run did not."""
_UNSQUASHED = {"sentence_transformers": {"activation_fn": "torch.nn.modules.linear.Identity"}}
"""A `CrossEncoder` otherwise ends a regression with a sigmoid."""
_ONE_SPACE_FIRST = [
    {"type": "Replace", "pattern": {"Regex": r"\A "}, "content": ""},
    {"type": "Prepend", "prepend": " "},
]


def save_as_scored(folder: Path) -> None:
    for name, content in scored_files(folder).items():
        if isinstance(content, str):
            (folder / name).write_text(content, encoding="utf-8")
        else:
            files.write_json(folder / name, content)


def scored_files(folder: Path) -> dict[str, Any]:
    """By name, the text or the JSON of the files that are to change."""
    card = ModelCard.read(folder)
    if not card.model.pretrained:
        return {}
    config_name = MODEL_CONFIG if card.model.lora else files.CONFIG
    model, encoder = described_in(folder / config_name), Encoder.load(folder)
    generates, found = TASKS[card.task].generates, dict[str, Any]()
    if isinstance(encoder.inputs, TokenInput):
        found |= _reading(model, encoder.inputs, generates)
        found[config_name] = _config(model, encoder.inputs, generates)
        if isinstance(encoder.target, ScaledTarget):
            found[config_name] |= _UNSQUASHED
    if generates:
        found[files.GENERATION_CONFIG] = _decoding(model, encoder, card.generation)
        if not isinstance(encoder.inputs, PrefixedInput):  # Only T5's answers lose spaces.
            stored = found.setdefault(files.TOKENIZER_CONFIG, _tokenizer_config(model))
            stored["clean_up_tokenization_spaces"] = False
    return found


def described_in(config_file: Path) -> Pretrained:
    """A saved model's settings and tokenizer, even if the weights beside them are an adapter."""
    config, name = files.read_json(config_file), str(config_file.parent)
    return Pretrained(
        files.ModelFiles(name, config_file.parent, None), family_of(name, config), config
    )


def _tokenizer_config(model: Pretrained) -> dict[str, Any]:
    return model.files.optional_json(files.TOKENIZER_CONFIG)


def _reading(model: Pretrained, inputs: TokenInput, generates: bool) -> Iterator[File]:
    stored = _tokenizer_config(model)
    is_cut_at_end = isinstance(inputs, FieldsInput | SentenceInput)
    stored["truncation_side"] = "right" if is_cut_at_end else inputs.tokens.truncation_side
    is_never_cut = generates and model.family.causal
    stored["model_max_length"] = model.max_positions if is_never_cut else inputs.shape[0]
    if getattr(inputs, "token_types", False):  # Not every class gives them unasked.
        stored["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
    if isinstance(inputs, SentenceInput):
        yield from _spaced_words(model, stored)
    if isinstance(inputs, ConversationInput):
        yield from _chat_template(model, inputs, stored)
    yield files.TOKENIZER_CONFIG, stored


def _spaced_words(model: Pretrained, stored: dict[str, Any]) -> Iterator[File]:
    """A byte-level tokenizer was given a space before every word, even the first.

    Some of transformers' classes read tokenizer.json, and others build their own from `stored`.
    """
    whole = model.files.optional_json(files.TOKENIZER)
    splitter = whole.get("pre_tokenizer") or {}
    if splitter.get("type") == "ByteLevel":
        stored["add_prefix_space"] = splitter["add_prefix_space"] = True
    elif any(step["type"] == "ByteLevel" for step in splitter.get("pretokenizers", ())):
        # As one step of several, as in Llama 3, ByteLevel would put a space before every piece.
        steps = [*filter(None, [whole.get("normalizer")]), *_ONE_SPACE_FIRST]
        whole["normalizer"] = {"type": "Sequence", "normalizers": steps}
    else:
        whole = {}
    if str(stored.get("tokenizer_class")).startswith(("GPT2Tokenizer", "RobertaTokenizer")):
        stored["add_prefix_space"] = True
    if whole:
        yield files.TOKENIZER, whole


def _chat_template(
    model: Pretrained, inputs: ConversationInput, stored: dict[str, Any]
) -> Iterator[File]:
    own = model.files.folder / files.CHAT_TEMPLATE
    template = own.read_text(encoding="utf-8") if own.is_file() else stored.get("chat_template")
    if inputs.layout == "plain":
        yield files.CHAT_TEMPLATE, layout_template("plain", inputs.tokens)
    elif isinstance(template, str) and inputs.dated(template) != template:
        yield files.CHAT_TEMPLATE, inputs.dated(template)


def _config(model: Pretrained, inputs: TokenInput, generates: bool) -> dict[str, Any]:
    if generates:  # By these, pipelines put words before a text, and choose their own decoding.
        config = without(model.config, ["prefix", "task_specific_params"])
        return config | {"prefix": prefix} if (prefix := getattr(inputs, "prefix", "")) else config
    if model.family.causal and inputs.tokens.suffix[-1:] == [model.settings.get("pad_token_id")]:
        # A classifier would take the token at which it was trained to read for padding.
        return model.config_with(pad_token_id=None)
    return model.config


def _decoding(model: Pretrained, encoder: Encoder, settings: GenerationConfig) -> dict[str, Any]:
    """A pipeline samples, or searches, unless it is told not to."""
    given = {**model.settings} | model.files.optional_json(files.GENERATION_CONFIG)
    decoding = {key: given[key] for key in _OF_THE_VOCABULARY if given.get(key) is not None}
    decoding |= {
        "do_sample": False,
        "num_beams": settings.beams,
        "max_new_tokens": encoder.max_new_tokens(settings),
        "eos_token_id": list(dict.fromkeys(model.end_ids + encoder.end_ids)),
    }
    if written := encoder.written:
        decoding |= {"decoder_start_token_id": written.opening[0], "eos_token_id": written.end_ids}
        banned = {"suppress_tokens": written.never, "begin_suppress_tokens": written.never_first}
        decoding |= {key: ids for key, ids in banned.items() if ids}
        if not written.may_cut:  # transformers refuses more than the decoder has room for.
            decoding["max_new_tokens"] = min(decoding["max_new_tokens"], written.max_length)
        if written.language:
            decoding |= {"language": written.language, "task": given.get("task") or "transcribe"}
    return decoding
