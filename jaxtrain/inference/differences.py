"""What a run does to its inputs or outputs that no file can tell transformers to do."""

import logging
from collections.abc import Iterator
from pathlib import Path

from jaxtrain.data.dataset import SAMPLE_RATE
from jaxtrain.data.encoders.encoder import Encoder
from jaxtrain.data.encoders.language import LanguageModelInput
from jaxtrain.data.encoders.text import FieldsInput, PrefixedInput, SentenceInput
from jaxtrain.hf.adapter import MODEL_CONFIG
from jaxtrain.hf.files import CONFIG
from jaxtrain.reporting.advice import adapter_advice
from jaxtrain.run_dir.as_scored import described_in
from jaxtrain.run_dir.folder import RunDir
from jaxtrain.run_dir.formats import ModelCard
from jaxtrain.tasks.question_answering import LONGEST_ANSWER, QuestionInput

logger = logging.getLogger(__name__)


def warn_of_differences(folder: Path, as_adapter: bool) -> None:
    for line in differences(folder, as_adapter):
        logger.warning("%s", line)


def differences(folder: Path, as_adapter: bool) -> Iterator[str]:
    """Each says what the user must do, to get the run's answers from this saved model."""
    card = ModelCard.read(folder)
    if not card.model.pretrained:
        return
    if as_adapter:
        yield adapter_advice("RUN")
        if card.model.quantize and not RunDir(folder).base.is_dir():
            yield (
                f"It was trained on the {card.model.quantize} rounding of its base, and gives "
                "other answers on the base itself. That export has the rounding."
            )
    model = described_in(folder / (MODEL_CONFIG if card.model.lora else CONFIG))
    encoder = Encoder.load(folder, model.tokenizer)
    if getattr(encoder.target, "is_log", False):
        yield "The model gives log1p of its target, which no head can undo. Apply expm1."
    if (
        isinstance(encoder.inputs, LanguageModelInput)
        and model.family.causal
        and encoder.inputs.tokens.suffix
    ):
        yield "transformers ends a bare text with a special token. Take that off a prompt's ids."
    yield from _of_inputs(encoder)


def _of_inputs(encoder: Encoder) -> Iterator[str]:
    inputs, length = encoder.inputs, encoder.input_shape[0]
    if inputs.input_kind == "image":
        yield (
            "jaxtrain shows transparent pixels on white, and scales 16-bit pictures to 8. "
            "Other tools do neither, so do that to any such picture first."
        )
    elif inputs.input_kind == "audio":
        whole = "joins their transcripts" if encoder.written else "averages their outputs"
        yield (
            f"jaxtrain cuts a clip of over {length / SAMPLE_RATE:g} s into pieces, and {whole}. "
            "transformers does not, so give it shorter ones."
        )
    elif isinstance(inputs, FieldsInput):
        text = "; ".join(f"{name}: ..." for name in inputs.columns)
        yield (
            f"The model reads a row as one text, {text!r}, without its empty cells. Write it so, "
            f"in up to {length} tokens: jaxtrain shortens the longest cells, and not the end."
        )
    elif isinstance(inputs, PrefixedInput) and inputs.prefix:
        yield f"Put {inputs.prefix!r} before each text. A tokenizer would add it to targets too."
    elif isinstance(inputs, SentenceInput):
        yield (
            f"jaxtrain tags a sentence of over {length} tokens in pieces, and transformers drops "
            "its end. Give it shorter ones."
        )
        yield from _of_words(inputs)
    elif isinstance(inputs, QuestionInput):
        yield (
            f"jaxtrain reads a long context in windows of {length} tokens, and takes the best span "
            f"of up to {LONGEST_ANSWER}. transformers gives only each token's scores: for the "
            "windows, pass truncation='only_second', return_overflowing_tokens=True and "
            f"stride={inputs.overlap}."
        )
    elif getattr(inputs, "prompts_end_in_space", False):
        yield "Leave off a prompt's last space. In training it was part of the answer's first word."


def _of_words(inputs: SentenceInput) -> Iterator[str]:
    """Some of transformers' classes ignore the saved setting that adds a space."""
    words, bare = ["to", "be"], inputs.tokens.bare
    trained = [token for ids in bare([inputs.space + word for word in words]) for token in ids]
    if bare([" ".join(words)]) != [trained]:
        spaced = " with a space before each," * len(inputs.space)
        yield (
            "This tokenizer cuts a sentence otherwise than its words. Give a list of words,"
            f"{spaced} and is_split_into_words=True."
        )
