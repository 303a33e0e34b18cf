"""A run's language model as one file for llama.cpp, which prompts it and stops as the run does."""

import logging
from collections.abc import Sequence
from pathlib import Path

import gguf
from jinja2 import TemplateError

from jaxtrain.atomic import clean_up, replacing_file
from jaxtrain.data.encoders.encoder import Encoder
from jaxtrain.data.encoders.language import LanguageModelInput, layout_template, models_template
from jaxtrain.errors import UserError
from jaxtrain.hf.adapter import Adapter, merged_tensors
from jaxtrain.hf.gguf.architecture import Translation
from jaxtrain.hf.gguf.file import MARK, STEPS, TYPES, new_writer, write_file
from jaxtrain.hf.gguf.vocabulary import Vocabulary
from jaxtrain.hf.merge import NEAR_GRID
from jaxtrain.hf.pretrained import Pretrained
from jaxtrain.inference.comparison import check_tensors
from jaxtrain.inference.differences import warn_of_differences
from jaxtrain.inference.ollama import write_modelfile
from jaxtrain.loading.find import base_of
from jaxtrain.run_dir.formats import ModelCard
from jaxtrain.run_dir.outputs import check_out, starts_with
from jaxtrain.tasks import TASKS

logger = logging.getLogger(__name__)


def export_gguf(folder: Path, out: Path, type: str) -> None:
    if type not in TYPES:
        raise UserError(f"There is no --type {type!r}. Choose {' or '.join(TYPES)}.")
    card = ModelCard.read(folder)
    if not card.model.pretrained or not TASKS[card.task].generates:
        other = "hf" if card.model.pretrained else "stablehlo"
        raise UserError(
            f"--format gguf is for Hugging Face models that write text. Use --format {other}."
        )
    if out.is_dir():
        raise UserError(f"--out: {out} is a folder. Name a file, such as model.gguf.")
    check_out(out, is_earlier_output=starts_with(MARK))
    adapter = Adapter(folder) if card.model.lora else None
    model = base_of(adapter) if adapter else Pretrained.open(folder)
    translation, prompting = Translation(model), _Prompting(folder, model)
    # llama.cpp changes its tokenizer for some names, so the user's own is not used.
    writer = new_writer(translation.architecture.name, model.family.name, type)
    translation.describe(writer)
    if adapter:
        stored = merged_tensors(adapter, model, None, card.model.quantize)
    else:
        stored = model.state_dict.save("causal_lm", model.state_dict.load("causal_lm"))
    tensors = translation.tensors(stored)
    prompting.describe(writer, rows=tensors["token_embd.weight"].shape[0])

    clean_up(out.absolute().parent, out.name)  # A killed export leaves gigabytes.
    with replacing_file(out.absolute()) as unfinished:
        was_quantised = bool(card.model.quantize or model.config.get(NEAR_GRID))
        written = write_file(writer, unfinished, tensors, type, was_quantised)
        fix = "Use --type f16." if type == "q8_0" else "Use --format hf."
        check_tensors(folder, translation.weights(written), STEPS[type], fix)
    decode = prompting.tokenizer.backend_tokenizer.decode
    stops = [decode([token], False) for token in prompting.stops]
    context = prompting.encoder.input_shape[0] + prompting.encoder.max_new_tokens(card.generation)
    write_modelfile(out, prompting.render, stops, card.generation.max_new_tokens, context)
    warn_of_differences(folder, as_adapter=False)


class _Prompting:
    """How the run turned a chat into tokens, and where its answers end."""

    def __init__(self, folder: Path, model: Pretrained) -> None:
        self.encoder = encoder = Encoder.load(folder, model.tokenizer)
        assert isinstance(encoder.inputs, LanguageModelInput)
        self._tokens, self._placeholder = encoder.inputs.tokens, model.family.placeholder
        self.tokenizer = self._tokens.pretrained
        # The tokens that the run learned to end with come first.
        self.stops = list(dict.fromkeys([*encoder.end_ids, *model.end_ids]))

        prefix, start = self._tokens.prefix, self.tokenizer.bos_token_id
        if prefix not in ([], [start]):
            raise UserError(
                f"--format gguf: this model's tokenizer starts a text with the ids {prefix}, and "
                "llama.cpp can add only its bos_token. Use --format hf."
            )
        layout, self._lead = getattr(encoder.inputs, "layout", "joined"), ""
        # Texts that were not chats may have been through the model's template beforehand.
        if models_template(self._tokens) and layout != "plain":
            self._template = encoder.inputs.dated(self.tokenizer.get_chat_template())
        else:
            self._template = layout_template(
                "plain" if layout == "plain" else "joined", self._tokens
            )
        self._samples = ["Two plus two"]
        if layout != "joined":
            turns = [("user", "Two plus two?"), ("assistant", "Four."), ("user", "Why?")]
            self._samples = [self._rendered(turns[:1]) or "", self._rendered(turns) or ""]
        has_start = self._samples[0].startswith(self.tokenizer.bos_token or "")
        self._adds_start = bool(prefix) and (layout != "template" or has_start)

    def describe(self, writer: gguf.GGUFWriter, rows: int) -> None:
        vocabulary = Vocabulary.of(self._tokens.backend, rows, self._samples, self._placeholder)
        vocabulary.describe(writer)
        self._lead = vocabulary.lead
        named = self.tokenizer.chat_template
        templates = (named if isinstance(named, dict) else {}) | {"default": self._template}
        lead = "{{ ' ' }}" if self._lead else ""
        # llama.cpp sets date_string to today, where Llama 3.1 was trained with its own default.
        texts = {n: lead + t.replace("date_string", "stated_date") for n, t in templates.items()}
        writer.add_chat_template([{"name": n, "template": text} for n, text in texts.items()])

        # A template is given the first two by name, so they must be the tokenizer's own.
        start, end = self.tokenizer.bos_token_id, self.tokenizer.eos_token_id
        stops = list(dict.fromkeys(token for token in [end, *self.stops] if token is not None))
        if not stops:
            raise UserError("--format gguf: this model has no token that ends a text.")
        writer.add_bos_token_id(stops[0] if start is None else start)
        slots = writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id
        for add, token in zip(slots, stops, strict=False):
            add(token)
        if left := self.tokenizer.convert_ids_to_tokens(stops[len(slots) :]):
            logger.warning("GGUF holds three stop tokens, so llama.cpp may not stop at %s.", left)
        if self.tokenizer.unk_token_id is not None:
            writer.add_unk_token_id(self.tokenizer.unk_token_id)
        writer.add_add_bos_token(self._adds_start)
        writer.add_add_eos_token(False)
        writer.add_sampling_temp(0.0)  # Answers were scored without sampling.

    def render(self, turns: Sequence[tuple[str, str]]) -> str | None:
        """The prompt for a chat, but for the start token if the file adds that."""
        if (text := self._rendered(turns)) is None:
            return None
        return self._lead + text.removeprefix(self.tokenizer.bos_token if self._adds_start else "")

    def _rendered(self, turns: Sequence[tuple[str, str]]) -> str | None:
        """None if the template does not take these turns."""
        chat = [{"role": role, "content": content} for role, content in turns]
        try:
            return self.tokenizer.apply_chat_template(
                chat, chat_template=self._template, tokenize=False, add_generation_prompt=True
            )
        except TemplateError:
            return None
