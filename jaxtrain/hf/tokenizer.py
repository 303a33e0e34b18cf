"""The one place that imports transformers."""

import os
import sys
from pathlib import Path
from typing import Any

from jaxtrain.errors import UserError

_hide_pytorch = False


def never_import_pytorch() -> None:
    """Halves the time that transformers takes to import where PyTorch is installed.

    transformers then offers no models for the rest of the process, so only a process that is
    jaxtrain's alone may call this. A notebook is not.
    """
    global _hide_pytorch
    _hide_pytorch = True


def load_tokenizer(folder: Path) -> Any:
    # Otherwise it announces that it has no models without PyTorch, which reads like a fault.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    hide = _hide_pytorch and not {"torch", "transformers"} & sys.modules.keys()
    if hide:
        sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        from transformers import AutoTokenizer
    finally:
        if hide:
            del sys.modules["torch"]  # transformers has seen, and remembers. SciPy would trip.
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises plain exceptions.
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"Cannot load the tokenizer in {folder}: {reason} "
            "Save it there again with save_pretrained, so that it has a tokenizer.json."
        ) from error
