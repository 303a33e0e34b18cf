"""Small data files and tokenizers, made on the spot."""

import csv
import json
from functools import cache

from jaxtrain.config.reading import ReadOptions
from jaxtrain.config.schema import Config
from jaxtrain.data.encoders.encoder import ModelNeeds
from jaxtrain.data.encoders.turns import as_conversation
from jaxtrain.data.prepare import prepare
from jaxtrain.data.sources import open_source
from jaxtrain.tasks import TASKS

CORPUS = ["the quick brown fox jumps over the lazy dog", "user assistant system hello there"]
CHATML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def prepared(needs, train, task="classification", seed=0, **data):
    """`needs` may be a word, such as "numbers". Splits may be paths or Python objects."""
    given = {"train": train} | {k: data.pop(k) for k in ("validation", "test") if k in data}
    config = Config(
        task=task, seed=seed, output="run", model={"name": "mlp"}, data={"train": "given", **data}
    )
    return prepare(
        config, TASKS[task], ModelNeeds(needs) if isinstance(needs, str) else needs, given
    )


def source(data):
    return open_source(data, ReadOptions())


def write_csv(path, **columns):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True)])
    return str(path)


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def rows_of(dataset, column="inputs"):
    ragged = dataset.column(column)
    return [ragged.row(index).tolist() for index in range(len(ragged))]


def prompt_ids(encoder, text):
    return encoder.inputs.encode_chat(as_conversation(text, None))[0]


def needs_of(tokenizer, **more):
    identity = f"{tokenizer.backend_tokenizer.to_str()}{tokenizer.chat_template}"
    return ModelNeeds("tokenizer", tokenizer=lambda: tokenizer, tokenizer_id=identity, **more)


@cache
def wordpiece():
    """Like BERT's, with the padding and truncation that some tokenizer.json files carry."""
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    special = {name: f"[{name.upper()}]" for name in ("pad", "unk", "cls", "sep", "mask")}
    letters = "abcdefghijklmnopqrstuvwxyz"
    pieces = [*special.values(), "the", "fox", "dog", *letters, *(f"##{c}" for c in letters)]
    backend = Tokenizer(models.WordPiece({p: i for i, p in enumerate(pieces)}, unk_token="[UNK]"))
    backend.normalizer = normalizers.BertNormalizer()
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    backend.enable_padding(length=7)
    backend.enable_truncation(7)
    names = {f"{name}_token": token for name, token in special.items()}
    return PreTrainedTokenizerFast(tokenizer_object=backend, **names)


@cache
def byte_level(template=None):
    """Like GPT-2's: no pad token, and no space added before a text."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=320,
        special_tokens=["<|eos|>", "<|start|>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(CORPUS, trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|eos|>", chat_template=template
    )
