"""The files by which sentence-transformers turns a transformer into an embedding model.

They are read in the layout of any release, and written in the old one, which every release loads.
"""

import json
import re
import shutil
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from jaxtrain.config.model import Pooling
from jaxtrain.data.encoders.embedding import SentenceSettings
from jaxtrain.errors import UserError
from jaxtrain.hf.files import CONFIG, TOKENIZER_CONFIG, ModelFiles, read_json, write_json
from jaxtrain.hf.pretrained import Pretrained

MODULES = "modules.json"
_MODEL = "config_sentence_transformers.json"
_TRANSFORMERS = [
    f"sentence_{kind}_config.json" for kind in ("bert", "roberta", "distilbert", "xlm-roberta")
]
_POOLING, _NORMALIZE = "1_Pooling", "2_Normalize"
SENTENCE_FILES = (MODULES, _MODEL, _TRANSFORMERS[0], f"{_POOLING}/{CONFIG}")
"""Those that jaxtrain writes."""

_MODES = {"cls": "first", "mean": "mean", "lasttoken": "last"}
_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_lasttoken": "lasttoken",
}
_PLAIN: dict[str, Any] = {
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_output_name": "token_embeddings",
}
"""Settings of the transformer's module, each with the one value that is implemented."""
_WIDTHS = "dim", "n_embd", "hidden_size"
_NO_LIMIT = 10**9
"""A tokenizer with no limit names a number above this."""


def sentence_settings(base: Pretrained, pooling: Pooling | None = None) -> SentenceSettings:
    """How a checkpoint makes one vector of a text, with `pooling` in place of its own if given.

    Without sentence-transformers' files, that is the mean, or a decoder's last token, as there.
    """
    files, tokenizer = sentence_holder(base), base.tokenizer_source.optional_json(TOKENIZER_CONFIG)
    width = next(base.settings[key] for key in _WIDTHS if key in base.settings)
    # A DeBERTa can read past its config's limit, but sentence-transformers stops there.
    limit = None if base.max_positions else base.settings.get("max_position_embeddings")
    if not files.fetch([MODULES]):
        usual: Pooling = "last" if base.family.causal else "mean"
        return SentenceSettings(pooling=pooling or usual, width=width, max_length=limit)
    try:
        return _settings(files, tokenizer, pooling, width)
    except (AttributeError, LookupError, TypeError, ValidationError) as error:
        raise UserError(
            f"model.pretrained: a setting in the sentence-transformers files of {files.name} is "
            f"missing or wrong ({str(error).splitlines()[0]}). Save or download the model again."
        ) from error


def write_sentence_files(folder: Path, settings: SentenceSettings) -> None:
    """Beside a saved model or adapter, and its tokenizer."""
    modules = {"Transformer": "", "Pooling": _POOLING}
    modules |= {"Normalize": _NORMALIZE} if settings.normalize else {}
    listed = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for n, (kind, path) in enumerate(modules.items())
    ]
    (folder / MODULES).write_text(json.dumps(listed, indent=2) + "\n")
    (folder / _POOLING).mkdir(exist_ok=True)
    flags = {flag: _MODES[mode] == settings.pooling for flag, mode in _FLAGS.items()}
    pooling = {"word_embedding_dimension": settings.width, "include_prompt": settings.pools_prompt}
    write_json(folder / _POOLING / CONFIG, pooling | flags)
    reading = {"max_seq_length": settings.max_length, "do_lower_case": settings.lower_case}
    write_json(folder / _TRANSFORMERS[0], reading)
    prompts = {"prompts": settings.prompts, "default_prompt_name": settings.default_prompt}
    write_json(folder / _MODEL, prompts | {"similarity_fn_name": "cosine"})
    # It pads its batches, which many decoders have no token for; on the left, positions would move.
    tokenizer = read_json(folder / TOKENIZER_CONFIG) | {"padding_side": "right"}
    if settings.pad_token:
        tokenizer["pad_token"] = settings.pad_token
    write_json(folder / TOKENIZER_CONFIG, tokenizer)


def sentence_holder(base: Pretrained) -> ModelFiles:
    """An adapter's own files come before its base's."""
    adapter = base.tokenizer_source
    return adapter if adapter.fetch([MODULES]) else base.files


def _settings(
    files: ModelFiles, tokenizer: dict[str, Any], pooling: Pooling | None, width: int
) -> SentenceSettings:
    def refusal(what: str, fix: str = "Choose another model") -> UserError:
        return UserError(
            f"model.pretrained: {files.name} has {what}, which jaxtrain does not implement. {fix}."
        )

    modules = _modules(files)
    kinds = [re.sub(r"^sentence_transformers\.(\w+\.)*", "", each["type"]) for each in modules]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise refusal(
            f"the modules {', '.join(kinds)}",
            "Choose a model of Transformer, Pooling and perhaps Normalize, such as "
            "sentence-transformers/all-MiniLM-L6-v2",
        )
    if modules[0]["path"]:
        raise refusal(f"its transformer in the folder {modules[0]['path']!r}")
    own = next(map(read_json, files.fetch(_TRANSFORMERS)), {})
    length, lower_case = own.pop("max_seq_length", None), own.pop("do_lower_case", False)
    for key, value in own.items():
        if value and value != _PLAIN.get(key) and key != "unpad_inputs":  # That is only for speed.
            raise refusal(f"{key} set to {value!r} in its {_TRANSFORMERS[0]}")
    stated = tokenizer.get("model_max_length") or _NO_LIMIT

    pool, *normalize = (files.optional_json(f"{each['path']}/{CONFIG}") for each in modules[1:])
    if not pool:
        raise LookupError(f"there is no {modules[1]['path']}/{CONFIG}")
    if any(name != "sentence_embedding" for each in normalize for name in each.values()):
        raise refusal("a Normalize module for other vectors than the text's")
    flagged = [_FLAGS.get(key, key) for key in pool if "pooling_mode_" in key and pool[key]]
    modes = pool.get("pooling_mode") or flagged or "mean"
    mode = modes if isinstance(modes, str) else " and ".join(modes)
    if not pooling and mode not in _MODES:
        raise refusal(f"the pooling {mode}", "Set model.pooling to first, mean or last")

    whole = files.optional_json(_MODEL)
    if whole.get("truncate_dim"):
        raise refusal(f"truncate_dim in its {_MODEL}", "Remove that, and cut the vectors yourself")
    settings = SentenceSettings(
        pooling=pooling or _MODES[mode],
        width=width,
        normalize=bool(normalize),
        max_length=length or (stated if stated < _NO_LIMIT else None),
        lower_case=lower_case,
        prompts={name: text or "" for name, text in (whole.get("prompts") or {}).items()},
        default_prompt=whole.get("default_prompt_name"),
        pools_prompt=pool.get("include_prompt", True),
        similarity=whole.get("similarity_fn_name") or "cosine",
    )
    if settings.prompt and not settings.pools_prompt:
        raise refusal("a default prompt that its pooling leaves out (include_prompt)")
    return settings


def _modules(files: ModelFiles) -> list[dict[str, Any]]:
    file = files.folder / MODULES
    try:
        modules = json.loads(file.read_bytes())
        if all(re.fullmatch(r"(\w[\w.-]*)?", module["path"]) for module in modules):
            return modules
    except (OSError, LookupError, TypeError, ValueError) as error:
        raise UserError(f"Cannot read {file}: {error!r}. Copy or download it again.") from error
    raise UserError(f"{file} names a folder that is not the model's own. Save the model again.")


def copy_sentence_files(files: ModelFiles, folder: Path) -> None:
    """All that `sentence_settings` reads of them."""
    if not files.fetch([MODULES]):
        return
    own = [f"{module['path']}/{CONFIG}" for module in _modules(files) if module["path"]]
    for file in files.fetch([MODULES, _MODEL, *_TRANSFORMERS, *own]):
        copy = folder / file.relative_to(files.folder)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(file, copy)
