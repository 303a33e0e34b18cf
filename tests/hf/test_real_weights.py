"""Real checkpoints against transformers. `pytest -s` prints the differences."""

import jax
import numpy as np
import pytest
from flax import nnx

from jaxtrain.hf.adapter import save_adapter
from jaxtrain.hf.pretrained import Pretrained
from jaxtrain.models.lora import add_lora
from jaxtrain.models.pure_model import Mode, PureModel
from tests.hf import tiny

pytestmark = pytest.mark.hub

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = ["The quickest way to learn a language is to", "Short."]


@pytest.mark.parametrize(
    ("name", "task"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", "token_classification"),
        ("distilbert/distilbert-base-uncased", "masked_lm"),
        ("google-bert/bert-base-uncased", "masked_lm"),
        ("FacebookAI/roberta-base", "masked_lm"),
        ("FacebookAI/xlm-roberta-base", "masked_lm"),
        ("answerdotai/ModernBERT-base", "masked_lm"),
        ("sentence-transformers/all-mpnet-base-v2", "token_classification"),
        ("distilbert/distilgpt2", "causal_lm"),
        (SMOLLM, "causal_lm"),
        ("google/vit-base-patch16-224", "classification"),
        ("microsoft/resnet-50", "classification"),
    ],
)
def test_logits_and_greedy_tokens(name, task):
    torch = pytest.importorskip("torch")
    base = Pretrained.open(name)
    ours = tiny.load(name, task, outputs=len(base.labels or tiny.LABELS))
    auto = tiny.auto_class(base.config["model_type"], task)
    labels = {"num_labels": 3} if task == "token_classification" else {}
    theirs = auto.from_pretrained(base.files.folder, dtype=torch.float32, **labels)
    if labels:  # It has no head, so both get the same new one.
        theirs.classifier.weight.data = torch.tensor(np.array(ours.head.classifier.kernel[...]).T)
        theirs.classifier.bias.data = torch.tensor(np.array(ours.head.classifier.bias[...]))

    if base.family.modality == "image":
        inputs, real = np.random.default_rng(0).uniform(-1, 1, (1, 224, 224, 3)).astype("f"), 1
        arguments = {"pixel_values": torch.tensor(inputs.transpose(0, 3, 1, 2))}
    else:
        texts = base.tokenizer()(TEXTS).input_ids
        inputs = tiny.padded(texts, 16, theirs.config.pad_token_id or 0)
        real = inputs.segments[..., None]
        arguments = {"input_ids": inputs.ids, "attention_mask": inputs.segments}
        arguments = {key: torch.tensor(value).long() for key, value in arguments.items()}
    with torch.no_grad():
        expected = theirs(**arguments).logits.numpy()
    difference = np.abs((np.asarray(tiny.forward(ours, inputs)) - expected) * real).max()
    print(f"\n{name}: largest difference {difference:.1e}")
    assert difference < 1e-3

    if base.family.causal:
        tokens = theirs.generate(torch.tensor(texts[:1]), max_new_tokens=20, do_sample=False)
        tokens = tokens[0, len(texts[0]) :].tolist()
        assert len(tokens) == 20
        generator, weights = tiny.writer(ours, base.end_ids)
        assert generator(weights, texts, 20)[0] == tokens


def test_modernbert_in_float16_and_beyond_its_window():
    torch, name = pytest.importorskip("torch"), "answerdotai/ModernBERT-base"
    base = Pretrained.open(name)
    model = PureModel(lambda rngs: base.build("masked_lm", None, None, rngs))
    readers = base.weights("masked_lm", {path: like.shape for path, like in model.params.items()})
    weights = {path: read() for path, read in readers.items()}
    ids = base.tokenizer()(" ".join(f"Line {n} is short." for n in range(16))).input_ids
    tokens = tiny.padded([ids], len(ids))
    theirs = tiny.auto_class("modernbert", "masked_lm").from_pretrained(base.files.folder)
    with torch.no_grad():
        expected = theirs(torch.tensor([ids])).logits.numpy()
        rounded = theirs.half()(torch.tensor([ids])).logits.float().numpy()

    def logits(precision):
        return jax.jit(lambda w: model.module(w, Mode(precision=precision))(tokens))(weights)

    whole = np.abs(logits("float32") - expected).max()
    half, their_half = (np.abs(each - expected).mean() for each in (logits("float16"), rounded))
    print(f"\n{name}, {len(ids)} tokens: largest difference {whole:.1e}")
    print(f"Mean error in float16: {half:.1e}, and {their_half:.1e} in transformers")
    assert len(ids) > 65
    assert whole < 1e-3
    assert half < 1.5 * their_half


def test_an_adapter_is_under_5_percent_of_its_base(tmp_path):
    base = Pretrained.open(SMOLLM)

    def build():
        model = base.build("causal_lm", None, None, nnx.Rngs(0))
        add_lora(model, 8, 16, 0.0, None, nnx.Rngs(0))
        return nnx.state(model, nnx.Param)

    state = jax.eval_shape(build)
    shapes = zip(tiny.flat(state), jax.tree.leaves(state), strict=True)
    trained = {path: np.ones(x.shape, np.float32) for path, x in shapes if "lora_" in path}
    save_adapter(base, tmp_path, trained, "causal_lm", alpha=16)
    size = sum(file.stat().st_size for file in tmp_path.iterdir())
    share = size / sum(file.stat().st_size for file in base.files.weight_files())
    print(f"\nadapter: {size / 1e6:.1f} MB, {share:.1%} of the base's weights")
    assert share < 0.05
