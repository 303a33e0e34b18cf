"""Real checkpoints against transformers. `pytest -s` prints the differences."""

import jax
import numpy as np
import pytest
from flax import nnx

from jaxtrain.hf.adapter import save_adapter
from jaxtrain.hf.pretrained import Pretrained
from jaxtrain.models.generation import generate
from jaxtrain.models.lora import add_lora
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
    if labels:  # MiniLM has no head, so both get the same new one.
        theirs.classifier.weight.data = torch.tensor(np.array(ours.head.classifier.kernel[...]).T)
        theirs.classifier.bias.data = torch.tensor(np.array(ours.head.classifier.bias[...]))

    if base.reads_images:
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

    if base.is_decoder:
        tokens = theirs.generate(torch.tensor(texts[:1]), max_new_tokens=20, do_sample=False)
        tokens = tokens[0, len(texts[0]) :].tolist()
        assert len(tokens) == 20
        assert generate(ours, texts[0], max_new_tokens=20, end_ids=base.end_ids) == tokens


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
