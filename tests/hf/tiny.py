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

from jaxtrain.compiler import Compiler
from jaxtrain.config.schema import HardwareConfig
from jaxtrain.hf.pretrained import Pretrained
from jaxtrain.inference.generator import Generator
from jaxtrain.models.cache import Arrivals, KeyValueCache, Tick, ring_shapes
from jaxtrain.models.parts import Tokens
from jaxtrain.models.pure_model import Mode, PureModel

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
WINDOW = 4
_GEMMA = {
    **_ROTARY,
    "head_dim": 8,
    "query_pre_attn_scalar": 5,
    "sliding_window": WINDOW,
    "pad_token_id": 1,
}
_GEMMA3 = {
    **_GEMMA,
    "sliding_window_pattern": 2,
    "rope_theta": 100.0,
    "rope_local_base_freq": 10.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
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
    "modernbert": {
        **_TEXT,
        **dict.fromkeys(["bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"], 2),
        "pad_token_id": 1,
        "global_attn_every_n_layers": 2,
        "local_attention": WINDOW,
        "global_rope_theta": 100.0,
        "local_rope_theta": 10.0,
        "classifier_pooling": "mean",
    },
    "deberta-v2": {  # As v3. The texts of the tests outrun its buckets.
        **_TEXT,
        "position_biased_input": False,
        "relative_attention": True,
        "pos_att_type": "p2c|c2p",
        "share_att_key": True,
        "norm_rel_ebd": "layer_norm",
        "position_buckets": 6,
        "max_relative_positions": 9,
    },
    "mpnet": {**_TEXT, "max_position_embeddings": POSITIONS + 2},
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
    # The caps are small enough to bend these models' scores and logits.
    "gemma2": {**_GEMMA, "attn_logit_softcapping": 1.5, "final_logit_softcapping": 3.0},
    "gemma3_text": _GEMMA3,
    "gemma3": {
        "text_config": _GEMMA3,
        "vision_config": {**_BLOCKS, "num_hidden_layers": 1, "image_size": 16, "patch_size": 8},
        "mm_tokens_per_image": 4,
    },
    "mistral": {**_ROTARY, "head_dim": 8, "sliding_window": WINDOW},
    "phi3": {  # As Phi-4-mini: grouped heads, of which a part turns, by LongRoPE.
        **_ROTARY,
        "hidden_size": 32,
        "pad_token_id": 1,
        "sliding_window": WINDOW,
        "partial_rotary_factor": 0.75,
        "max_position_embeddings": 4 * POSITIONS,
        "original_max_position_embeddings": POSITIONS,
        "rope_scaling": {"type": "longrope", "short_factor": [1.1, 1.5, 2], "long_factor": [9] * 3},
    },
    "smollm3": {**_ROTARY, "pad_token_id": 1, "no_rope_layer_interval": 2},
    "t5": {
        **{"d_model": 16, "d_kv": 8, "d_ff": 24, "num_heads": 4, "vocab_size": VOCABULARY},
        **{"num_layers": 2, "num_decoder_layers": 3, "decoder_start_token_id": 0},
        **{"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12},
    },
    "vit": {**_BLOCKS, "image_size": IMAGE_SIZE, "patch_size": 8},
    "resnet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 2]},
    "dinov2": {**_BLOCKS, "image_size": 20, "patch_size": 4, "mlp_ratio": 2},  # It interpolates.
    "convnext": {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]},
    "whisper": {  # It hears one second.
        **_END,
        **dict.fromkeys(("encoder_layers", "decoder_layers"), 2),
        **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 4),
        **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim"), 24),
        "d_model": 16,
        "classifier_proj_size": 8,
        "max_source_positions": 50,
        "max_target_positions": POSITIONS,
        "vocab_size": VOCABULARY,
        "pad_token_id": 0,
        "decoder_start_token_id": 1,
        "begin_suppress_tokens": None,
    },
}
ENCODERS = ["distilbert", "bert", "roberta", "xlm-roberta", "modernbert", "deberta-v2", "mpnet"]
GEMMAS = ["gemma2", "gemma3_text", "gemma3"]
DECODERS = ["gpt2", "llama", "qwen2", "qwen3", *GEMMAS, "mistral", "phi3", "smollm3"]
VISION = ["vit", "resnet", "dinov2", "convnext"]
AUDIO = ["whisper"]


def auto_class(family, task):
    pytest.importorskip("torch")
    import transformers

    whole = "ImageClassification" if family in VISION else "SequenceClassification"
    whole = "AudioClassification" if family in AUDIO else whole
    kinds = {
        "token_classification": "TokenClassification",
        "question_answering": "QuestionAnswering",
        "masked_lm": "MaskedLM",
        "causal_lm": "CausalLM",
        "seq2seq": "SpeechSeq2Seq" if family in AUDIO else "Seq2SeqLM",
    }
    return getattr(transformers, f"AutoModelFor{kinds.get(task, whole)}")


def default_task(family):
    if family == "t5":
        return "seq2seq"
    if family in VISION + AUDIO:
        return "classification"
    return "causal_lm" if family in DECODERS else "masked_lm"


def labels_for(head):
    return None if head in ("masked_lm", "causal_lm", "question_answering", "seq2seq") else LABELS


def tiny_model(family, task, **settings):
    """Every tensor is random, so that a swapped bias or a skipped norm changes the logits."""
    torch = pytest.importorskip("torch")
    from transformers import AutoConfig

    if labels_for(task):
        settings = {"id2label": dict(enumerate(LABELS)), **settings}
    config = AutoConfig.for_model(family, **json.loads(json.dumps(SETTINGS[family])) | settings)
    model = auto_class(family, task).from_config(config).eval()
    if family == "gemma2":  # In older releases, the default attention leaves out the soft cap.
        model.set_attn_implementation("eager")
    generator = torch.Generator().manual_seed(0)
    neutral = 0 if family in GEMMAS else 1  # Gemma's norms scale by one plus their weights.
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            scale = tensor.ndim == 1 and name.endswith(("weight", "running_var"))
            noise = torch.randn(tensor.shape, generator=generator)
            tensor.copy_(neutral + 0.1 * noise if scale else 0.2 * noise)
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
    elif family in AUDIO:
        feature_extractor().save_pretrained(folder)
    else:
        tiny_tokenizer(family).save_pretrained(folder)


def feature_extractor():
    from transformers import WhisperFeatureExtractor

    return WhisperFeatureExtractor(chunk_length=1)


def pillow_processor(name):
    """transformers' image processor that needs no PyTorch. In 5.0 that has the plain name."""
    import transformers

    return getattr(transformers, f"{name}Pil", None) or getattr(transformers, name)


def tiny_tokenizer(family):
    """One token a character. A decoder's has a chat template and no pad token."""
    import transformers
    from tokenizers.pre_tokenizers import ByteLevel

    def numbered(tokens):
        return {token: index for index, token in enumerate(tokens)}

    letters = string.ascii_lowercase + string.digits
    if family == "deberta-v2":
        pieces = ["[PAD]", "[CLS]", "[SEP]", "[UNK]", "[MASK]", "▁", *letters, *string.punctuation]
        scored = [(piece, 0.0) for piece in pieces]
        return transformers.DebertaV2Tokenizer(vocab=scored, model_max_length=POSITIONS)
    if family == "mpnet":
        special = ["<s>", "<pad>", "</s>", "[UNK]", "<mask>"]
        tokens = [*special, *letters, *string.punctuation, *(f"##{c}" for c in letters)]
        return transformers.MPNetTokenizer(vocab=numbered(tokens), model_max_length=POSITIONS)
    if family in ("bert", "distilbert"):
        special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
        tokens = [*special, *letters, *string.punctuation, *(f"##{c}" for c in letters)]
        kind = transformers.BertTokenizer if family == "bert" else transformers.DistilBertTokenizer
        return kind(vocab=numbered(tokens), model_max_length=POSITIONS)
    if family == "t5":
        letters = "▁" + string.ascii_letters + string.digits + ".,:?!'"
        pieces = [(piece, -1.0) for piece in ("<pad>", "</s>", "<unk>", *letters)]
        return transformers.T5Tokenizer(vocab=pieces, extra_ids=0)
    alphabet = sorted(ByteLevel.alphabet())
    if family in ENCODERS:
        tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *alphabet]
        return transformers.RobertaTokenizer(numbered(tokens), [], model_max_length=POSITIONS)
    if family in GEMMAS:
        special = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"]
        return transformers.GemmaTokenizer(
            vocab=numbered([*special, "▁", *(f"<0x{byte:02X}>" for byte in range(256))]),
            merges=[],
            model_max_length=POSITIONS,
            chat_template=CHAT_TEMPLATE.replace("<|endoftext|>", "<eos>"),
        )
    return transformers.GPT2Tokenizer(
        numbered(["<|endoftext|>", *alphabet]),
        [],
        model_max_length=POSITIONS,
        chat_template=CHAT_TEMPLATE,
    )


def flat(state):
    """A state's variables by their stored paths, which leave out an adapter's `base`."""
    return {
        "/".join(str(part) for part in path if part != "base"): variable
        for path, variable in nnx.to_flat_state(state)
    }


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


def through_the_cache(model, weights, text, prompt_length, outputs):
    """`outputs(module, tokens, caches)` for a prompt at once, and then for each later token.

    The cache starts full of another text's values, and its clock is about to go round.
    """

    @quick_jit
    def advance(weights, rings, event, ids, positions):
        caches = [KeyValueCache(own, event) for own in rings]
        tokens = Tokens(ids, np.ones(ids.shape, np.int32), positions)
        return outputs(model.module(weights, Mode()), tokens, caches)[0], [c.rings for c in caches]

    module = model.module(weights, Mode())
    shapes = ring_shapes(getattr(module, "backbone", module).blocks.layers, 1, len(text))
    rings = jax.tree.map(lambda like: np.full(like.shape, 9, like.dtype), shapes)
    text, clock, first = np.array(text), len(text) - 2, np.arange(prompt_length)
    calls = [(Arrivals(clock, 0 * first[None], prompt_length - first[None]), first[None])]
    for step, position in enumerate(np.arange(prompt_length, len(text))[:, None]):
        calls.append((Tick(clock + step, position), position[None]))
    found = []
    for event, positions in calls:
        output, rings = advance(weights, rings, event, text[positions], positions)
        found.extend(np.asarray(output))
    return found


def writer(model, end_ids=(), devices=1, **hardware):
    """A `Generator` for this module, and the weights to call it with."""
    hardware = HardwareConfig(**hardware)
    compiler = Compiler.for_devices(jax.devices()[:devices], hardware, "float32", attends=True)
    graph, state = nnx.split(model)
    pure, weights = PureModel(lambda rngs: nnx.merge(graph, state, copy=True)), weights_of(model)
    like = compiler.as_state(weights, fsdp=devices > 1)
    weights = jax.tree.map(lambda array, at: jax.device_put(array, at.sharding), weights, like)
    return Generator(lambda held: pure.module(held, Mode()), like, compiler, end_ids), weights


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


def packed(rows, length):
    """Several texts a row."""

    def column(values):
        joined = [np.concatenate([values(i, text) for i, text in enumerate(row)]) for row in rows]
        return np.array([np.pad(row, (0, length - len(row))) for row in joined], np.int32)

    return Tokens(
        ids=column(lambda _, text: text),
        segments=column(lambda index, text: np.full(len(text), index + 1)),
        positions=column(lambda _, text: np.arange(len(text))),
    )


def sample_inputs(family, task, pad=0):
    """The same padded batch for us and for transformers, and which outputs are real."""
    torch = pytest.importorskip("torch")
    random = np.random.default_rng(1)
    if family in VISION:
        images = random.normal(size=(3, IMAGE_SIZE, IMAGE_SIZE, 3)).astype(np.float32)
        return images, {"pixel_values": torch.tensor(images.transpose(0, 3, 1, 2))}, np.ones((3, 1))
    if family in AUDIO:
        clips = [random.normal(0, 0.1, n).astype(np.float32) for n in (16000, 9000, 500)]
        theirs = feature_extractor()(clips, sampling_rate=16000, return_tensors="pt")
        return np.stack([np.pad(c, (0, 16000 - len(c))) for c in clips]), theirs, np.ones((3, 1))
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


def logits_of(output):
    """transformers' logits, laid out as ours are."""
    if "start_logits" in output:
        return pytest.importorskip("torch").stack([output.start_logits, output.end_logits], -1)
    return output.logits


def assert_same_logits(ours, references, family, task):
    pad = getattr(references[0].config, "pad_token_id", None) or 0
    inputs, arguments, real = sample_inputs(family, task, pad)
    logits = np.asarray(forward(ours, inputs))
    for theirs in references:
        expected = logits_of(theirs(**arguments)).detach().numpy()
        actual = logits.reshape(expected.shape)
        np.testing.assert_allclose(actual * real, expected * real, atol=1e-4, rtol=0)


def configured(folder, family, **settings):
    """A model with a config.json and nothing else, which needs no PyTorch."""
    folder.mkdir(exist_ok=True)
    config = {"model_type": family, **SETTINGS[family], **settings}
    if "text_config" in config:
        config["text_config"] = config["text_config"] | settings
    (folder / "config.json").write_text(json.dumps(config))
    return Pretrained.open(folder)
