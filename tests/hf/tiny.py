"""Tiny random transformers models with tokenizers, and their twins in jaxtrain.

Only `tiny_model` and `tiny_folder` need PyTorch.
"""

import functools
import json
import string

import jax
import numpy as np
import pytest
from flax import nnx

from jaxtrain.hf.pretrained import Pretrained
from jaxtrain.models.parts import Tokens

VOCABULARY = 300
POSITIONS = 64
IMAGE_SIZE = 16
LABELS = ["low", "middle", "high"]
CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)

_BLOCKS = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 24,
}
_TEXT = {**_BLOCKS, "vocab_size": VOCABULARY, "max_position_embeddings": POSITIONS}
_ROBERTA = {**_TEXT, "max_position_embeddings": POSITIONS + 2, "type_vocab_size": 1}
_END = {"bos_token_id": 0, "eos_token_id": 0}
_ROTARY = {**_TEXT, **_END, "num_key_value_heads": 2}
SETTINGS = {
    "distilbert": {
        "dim": 16,
        "n_layers": 2,
        "n_heads": 4,
        "hidden_dim": 24,
        "vocab_size": VOCABULARY,
        "max_position_embeddings": POSITIONS,
    },
    "bert": _TEXT,
    "roberta": _ROBERTA,
    "xlm-roberta": {**_ROBERTA, "layer_norm_eps": 1e-5},
    "gpt2": {
        **_END,
        "n_embd": 16,
        "n_layer": 2,
        "n_head": 4,
        "vocab_size": VOCABULARY,
        "n_positions": POSITIONS,
    },
    "llama": {
        **_ROTARY,
        "head_dim": 8,
        # These put one pair of features in each of Llama 3's three bands, at least.
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 100.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 32,
        },
    },
    "qwen2": {**_ROTARY, "tie_word_embeddings": True},
    "qwen3": {**_ROTARY, "head_dim": 8},
    "vit": {**_BLOCKS, "image_size": IMAGE_SIZE, "patch_size": 8},
    "resnet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 2]},
}
ENCODERS = ["distilbert", "bert", "roberta", "xlm-roberta"]
DECODERS = ["gpt2", "llama", "qwen2", "qwen3"]
VISION = ["vit", "resnet"]


def auto_class(family, task):
    pytest.importorskip("torch")
    import transformers

    whole = "ImageClassification" if family in VISION else "SequenceClassification"
    kinds = {
        "token_classification": "TokenClassification",
        "masked_lm": "MaskedLM",
        "causal_lm": "CausalLM",
    }
    return getattr(transformers, f"AutoModelFor{kinds.get(task, whole)}")


def default_task(family):
    if family in VISION:
        return "classification"
    return "causal_lm" if family in DECODERS else "masked_lm"


def tiny_model(family, task, **settings):
    """Every tensor is random, so that a swapped bias or a skipped norm changes the logits."""
    torch = pytest.importorskip("torch")
    from transformers import AutoConfig

    if not task.endswith("_lm"):
        settings = {"id2label": dict(enumerate(LABELS)), **settings}
    config = AutoConfig.for_model(family, **json.loads(json.dumps(SETTINGS[family])) | settings)
    model = auto_class(family, task).from_config(config).eval()
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            scale = tensor.ndim == 1 and name.endswith(("weight", "running_var"))
            noise = torch.randn(tensor.shape, generator=generator)
            tensor.copy_(1 + 0.1 * noise if scale else 0.2 * noise)
    return model


def tiny_folder(folder, family, task=None, **settings):
    """Writes a model that `pretrained:` can name, and returns the folder."""
    tiny_model(family, task or default_task(family), **settings).save_pretrained(folder)
    write_preprocessor(folder, family)
    return folder


def write_preprocessor(folder, family):
    if family in VISION:
        processor = {
            "image_processor_type": "ViTImageProcessor",
            "size": {"height": IMAGE_SIZE, "width": IMAGE_SIZE},
            "image_mean": [0.5] * 3,
            "image_std": [0.5] * 3,
        }
        (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    else:
        tiny_tokenizer(family).save_pretrained(folder)


def tiny_tokenizer(family):
    """One token a character. A decoder's has a chat template and no pad token."""
    import transformers
    from tokenizers.pre_tokenizers import ByteLevel

    def numbered(tokens):
        return {token: index for index, token in enumerate(tokens)}

    if family in ("bert", "distilbert"):
        letters = string.ascii_lowercase + string.digits
        special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
        tokens = [*special, *letters, *string.punctuation, *(f"##{c}" for c in letters)]
        kind = transformers.BertTokenizer if family == "bert" else transformers.DistilBertTokenizer
        return kind(vocab=numbered(tokens), model_max_length=POSITIONS)
    alphabet = sorted(ByteLevel.alphabet())
    if family in ENCODERS:
        tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *alphabet]
        return transformers.RobertaTokenizer(numbered(tokens), [], model_max_length=POSITIONS)
    return transformers.GPT2Tokenizer(
        numbered(["<|endoftext|>", *alphabet]),
        [],
        model_max_length=POSITIONS,
        chat_template=CHAT_TEMPLATE,
    )


def flat(state):
    """A state's variables by path."""
    return {"/".join(map(str, path)): variable for path, variable in nnx.to_flat_state(state)}


def weights_of(model, kinds=(nnx.Param, nnx.BatchStat)):
    return {path: np.asarray(v[...]) for path, v in flat(nnx.state(model, kinds)).items()}


def filled(build, readers=lambda shapes: {}):
    """The model from `build(rngs)` in evaluation mode, random wherever `readers` gives nothing.

    It runs no initialiser, because compiling those would take most of a test's time.
    """
    graph, state, streams = nnx.split(
        nnx.eval_shape(lambda: build(nnx.Rngs(0))), (nnx.Param, nnx.BatchStat), ...
    )
    shapes = dict(zip(flat(state), (leaf.shape for leaf in jax.tree.leaves(state)), strict=True))
    found, random = readers(shapes), np.random.default_rng(0)
    arrays = [found[p]() if p in found else random.normal(0, 0.3, s) for p, s in shapes.items()]
    arrays = [jax.device_put(array.astype(np.float32)) for array in arrays]

    def start(leaf):
        return jax.random.key(0) if leaf.dtype != np.uint32 else np.zeros((), np.uint32)

    state = jax.tree.unflatten(jax.tree.structure(state), arrays)
    model = nnx.merge(graph, state, jax.tree.map(start, streams))
    model.eval()
    return model


def load(source, task, outputs=3, keep_head=True):
    """jaxtrain's model with the weights of a folder or a hub name."""
    base = Pretrained.open(source)
    return filled(
        lambda rngs: base.build(task, outputs, None, rngs),
        lambda shapes: base.weights(task, shapes, keep_head),
    )


@functools.cache
def _quick_options():
    options = {"xla_backend_optimization_level": 0, "xla_cpu_parallel_codegen_split_count": 1}
    older_emitters = {**options, "xla_cpu_use_fusion_emitters": False}
    try:
        jax.jit(abs).lower(1.0).compile(older_emitters)
    except jax.errors.JaxRuntimeError:  # This jaxlib does not have them.
        return options
    return older_emitters


def quick_jit(function):
    """`jax.jit` that compiles about four times sooner, for programs that run once."""
    return jax.jit(function, compiler_options=_quick_options())


def forward(model, inputs):
    graph, state = nnx.split(model)
    return quick_jit(lambda state, inputs: nnx.merge(graph, state)(inputs))(state, inputs)


def gradients(model, loss):
    """`loss(model)` gives a number and something else. Returns that, and gradients by path."""
    graph, parameters, rest = nnx.split(model, nnx.Param, ...)
    differentiate = jax.grad(
        lambda p, rest: loss(nnx.merge(graph, p, rest, copy=True)), has_aux=True
    )
    found, extra = quick_jit(differentiate)(parameters, rest)
    return extra, {path: np.asarray(variable[...]) for path, variable in flat(found).items()}


def padded(texts, length, pad=0):
    """One text a row."""
    ids = np.array([[*text, *[pad] * (length - len(text))] for text in texts], np.int32)
    real = (np.arange(length) < np.array([[len(text)] for text in texts])).astype(np.int32)
    return Tokens(ids, real, np.arange(length, dtype=np.int32) * real)


def sample_inputs(family, task, pad=0):
    """The same padded batch for us and for transformers, and which outputs are real."""
    torch = pytest.importorskip("torch")
    random = np.random.default_rng(1)
    if family in VISION:
        images = random.normal(size=(3, IMAGE_SIZE, IMAGE_SIZE, 3)).astype(np.float32)
        return images, {"pixel_values": torch.tensor(images.transpose(0, 3, 1, 2))}, np.ones((3, 1))
    lengths = np.array([12, 7, 1])
    tokens = padded([random.integers(5, VOCABULARY, n) for n in lengths], 12, pad)
    theirs = {"input_ids": tokens.ids, "attention_mask": tokens.segments}
    if family == "bert":
        tokens = tokens._replace(types=(tokens.positions > 4).astype(np.int32))
        theirs["token_type_ids"] = tokens.types
    theirs = {name: torch.tensor(value).long() for name, value in theirs.items()}
    if task in ("classification", "regression"):
        reads = (lengths - 1) * (family in DECODERS)
        return tokens._replace(reads=reads[:, None].astype(np.int32)), theirs, np.ones((3, 1))
    return tokens, theirs, tokens.segments[..., None]


def assert_same_logits(ours, references, family, task):
    pad = getattr(references[0].config, "pad_token_id", None) or 0
    inputs, arguments, real = sample_inputs(family, task, pad)
    logits = np.asarray(forward(ours, inputs))
    for theirs in references:
        expected = theirs(**arguments).logits.detach().numpy()
        actual = logits.reshape(expected.shape)
        np.testing.assert_allclose(actual * real, expected * real, atol=1e-4, rtol=0)


def configured(folder, family, **settings):
    """A model with a config.json and nothing else, which needs no PyTorch."""
    folder.mkdir(exist_ok=True)
    config = {"model_type": family, **SETTINGS[family], **settings}
    (folder / "config.json").write_text(json.dumps(config))
    return Pretrained.open(folder)
