"""The one place that imports transformers."""

import os
import sys
from typing import Any

from jaxtrain.errors import UserError
from jaxtrain.hf.files import TOKENIZER, TOKENIZER_CONFIG, ModelFiles

_hide_pytorch = False


def never_import_pytorch() -> None:
    """Halves the time that transformers takes to import where PyTorch is installed.

    transformers then offers no models for the rest of the process, so only a process that is
    jaxtrain's alone may call this. A notebook is not.
    """
    global _hide_pytorch
    _hide_pytorch = True


def is_mislabelled(files: ModelFiles) -> bool:
    """Whether a byte-level tokenizer claims to be Llama's, as DeepSeek's do.

    Built as Llama's, it would drop every space. transformers 5.15 knows these only by their hub
    names, which a folder does not have.
    """
    declared = files.optional_json(TOKENIZER_CONFIG).get("tokenizer_class") or ""
    if not declared.startswith("LlamaTokenizer"):
        return False
    return (files.optional_json(TOKENIZER).get("decoder") or {}).get("type") == "ByteLevel"


def load_tokenizer(files: ModelFiles) -> Any:
    # Otherwise it announces that it has no models without PyTorch, which reads like a fault.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    hide = _hide_pytorch and not {"torch", "transformers"} & sys.modules.keys()
    if hide:
        sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        from transformers import AutoTokenizer, TokenizersBackend
    finally:
        if hide:
            del sys.modules["torch"]  # transformers has seen, and remembers. SciPy would trip.
    loader = TokenizersBackend if is_mislabelled(files) else AutoTokenizer
    try:
        return loader.from_pretrained(files.folder, trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises plain exceptions.
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"Cannot load the tokenizer of {files.name}: {reason} "
            "Save it again with save_pretrained, so that it has a tokenizer.json."
        ) from error
