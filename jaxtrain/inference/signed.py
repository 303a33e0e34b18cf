"""Text that users may edit, with a last line that tells whether it is still as we wrote it."""

import zlib


def sign(text: str, comment: str) -> str:
    """`comment` is how the file's language writes one, with {} for its words."""
    words = f"jaxtrain replaces this file unless it is edited. {zlib.crc32(text.encode()):08x}"
    return f"{text}{comment.format(words)}\n"


def is_unedited(content: bytes, comment: str) -> bool:
    text = content.decode(errors="replace")
    return text == sign(text[: text.rfind("\n", 0, -1) + 1], comment)
