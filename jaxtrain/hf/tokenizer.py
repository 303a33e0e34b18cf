"""A model's tokenizer, by way of transformers, which is slow to import."""

import os
from typing import Any

from jaxtrain.errors import UserError
from jaxtrain.hf.family import Family
from jaxtrain.hf.files import CONFIG, TOKENIZER, TOKENIZER_CONFIG, ModelFiles


def is_mislabelled(files: ModelFiles) -> bool:
    """Whether a byte-level tokenizer claims to be Llama's, as DeepSeek's do.

    Built as Llama's, it would drop every space. transformers 5.15 knows these only by their hub
    names, which a folder does not have.
    """
    declared = files.optional_json(TOKENIZER_CONFIG).get("tokenizer_class") or ""
    if not declared.startswith("LlamaTokenizer"):
        return False
    return (files.optional_json(TOKENIZER).get("decoder") or {}).get("type") == "ByteLevel"


def load_tokenizer(files: ModelFiles, family: Family) -> Any:
    # Otherwise it announces that it has no models without PyTorch, which reads like a fault.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    loader = _tokenizer_class(files, family)
    try:
        tokenizer = loader.from_pretrained(files.folder, trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises plain exceptions.
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"Cannot load the tokenizer of {files.name}: {reason} "
            "Save it again with save_pretrained, so that it has a tokenizer.json."
        ) from error
    if type(tokenizer).__name__ == "DebertaV2Tokenizer" and not tokenizer("").input_ids:
        # transformers 5.0 builds DeBERTa's tokenizer with no [CLS], where a classifier reads.
        from tokenizers.processors import BertProcessing

        end = tokenizer.sep_token, tokenizer.sep_token_id
        start = tokenizer.cls_token, tokenizer.cls_token_id
        tokenizer.backend_tokenizer.post_processor = BertProcessing(end, start)
    return tokenizer


def _tokenizer_class(files: ModelFiles, family: Family) -> Any:
    """The class that `AutoTokenizer` would choose, or `AutoTokenizer` itself in an odd case.

    It is slow to import where PyTorch is installed, since it brings in the models' configs.
    """
    import transformers

    if is_mislabelled(files):
        return transformers.TokenizersBackend
    stored = files.optional_json(TOKENIZER_CONFIG)
    named = stored.get("tokenizer_class") or files.optional_json(CONFIG).get("tokenizer_class")
    name = named or family.processor
    if name != "PreTrainedTokenizerFast":  # Any other `Fast` class is left from version 4.
        name = str(name).removesuffix("Fast")
    if family.overrides_tokenizer and name != family.processor:
        return transformers.AutoTokenizer
    found = getattr(transformers, name, None)
    is_plain = isinstance(found, type) and issubclass(found, transformers.TokenizersBackend)
    return found if is_plain and "auto_map" not in stored else transformers.AutoTokenizer
