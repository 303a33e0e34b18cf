"""The weights that leave are the ones that were scored, and an export that is not fails."""

import functools
import json
import shutil
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import jaxtrain
from jaxtrain.checkpoints.ownership import SEAL
from jaxtrain.data.prepare import prepare
from jaxtrain.errors import JaxtrainError, UserError
from jaxtrain.hf import merge, saving
from jaxtrain.hf.gguf import file as gguf_file
from jaxtrain.hf.gguf.architecture import Translation
from jaxtrain.hf.pretrained import Pretrained
from jaxtrain.hf.tensors import Tensor, open_tensors, write_tensors
from jaxtrain.inference import export
from jaxtrain.inference import gguf as gguf_export
from jaxtrain.inference.differences import differences
from jaxtrain.loading.find import find_source
from jaxtrain.loading.model import Model
from jaxtrain.run_dir.formats import CARD, ModelCard
from tests.cases.conftest import INPUTS
from tests.data.sounds import recorded, tone
from tests.hf import encoder_decoders, tiny
from tests.inference.losses import Losses, untrained
from tests.inference.models import _PLAN, random_model, tokenizer
from tests.run.runs import reviews, settings, train

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.slow

DATA = str(INPUTS / "tasks/merge_small_update.jsonl")
SCHEMES = [None, "int4", "int8"]
CAUSAL = {"task": "causal_lm", "data.train": DATA, "training": {"steps": 30, "batch_size": 4}}


def write_base(folder, dtype=torch.bfloat16, noise=0.0):
    """Wide enough that the noise of honest rounding is small beside a gentle run's gain."""
    model = random_model("llama", hidden_size=256, intermediate_size=256)
    for tensor in (tensor for tensor in model.state_dict().values() if tensor.ndim == 2):
        tensor.mul_(0.2 * (1 + noise * torch.randn(tensor.shape)))
    model.to(dtype).save_pretrained(folder)
    tokenizer("llama3", None).save_pretrained(folder)
    return str(folder)


class Tuned(NamedTuple):
    run: jaxtrain.Run
    losses: Losses
    before: float
    after: float

    def assert_kept(self, loss):
        assert loss == pytest.approx(self.after, abs=(self.before - self.after) / 10)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_base(tmp_path_factory.mktemp("exports") / "weights")


@pytest.fixture(scope="module")
def tuned(base):
    """Most of its update is under half a step of bfloat16. Its data is gone."""

    @functools.cache
    def on(scheme):
        folder = Path(base).with_name(str(scheme))
        model = {"pretrained": base, "lora": {}, "quantize": scheme}
        data = shutil.copyfile(DATA, folder.with_suffix(".jsonl"))
        changes = {"model": model, "data.train": str(data), "optimizer.learning_rate": 2e-5}
        run = train(folder, CAUSAL | changes)
        data.unlink()
        losses = Losses(run, DATA)
        return Tuned(run, losses, losses.at_the_start_of(**model), run.evaluate(DATA)["loss"])

    return on


@pytest.mark.parametrize("scheme", SCHEMES)
def test_transformers_and_peft_get_the_gain_of_a_gentle_run(tuned, scheme):
    gentle = tuned(scheme)
    gentle.run.export("whole", "hf")
    gentle.assert_kept(gentle.losses.in_transformers("whole"))
    gentle.run.export("adapter", "peft")
    gentle.assert_kept(gentle.losses.in_peft("adapter"))
    assert Path("adapter/base").is_dir() == bool(scheme)
    written = [file for name in ("whole", "adapter") for file in Path(name).rglob("*.*")]
    assert not any(b"Aye, captain" in file.read_bytes() for file in written)
    for folder, is_unrounded in (gentle.run.folder / "model", scheme), (Path("adapter"), None):
        assert ("rounding of its base" in " ".join(differences(folder, True))) == bool(is_unrounded)
    if scheme == "int4":
        assert jaxtrain.load("adapter").evaluate(DATA)["loss"] == pytest.approx(gentle.after)


@pytest.mark.llama_cpp
@pytest.mark.parametrize("scheme", [None, "int4"])
def test_llama_cpp_gets_the_gain_of_a_gentle_run(tuned, scheme, tmp_path):
    gentle, file = tuned(scheme), tmp_path / "model.gguf"
    for kind in ("f16", "q8_0"):
        gentle.run.export(file, "gguf", type=kind)
        gentle.assert_kept(gentle.losses.in_llama_cpp(file))


@pytest.mark.parametrize("scheme", [None, "int4"])
def test_a_later_run_starts_with_the_gain(tuned, scheme):
    gentle = tuned(scheme)
    gentle.assert_kept(gentle.losses.at_the_start_of(pretrained=str(gentle.run.folder)))


def test_dpo_in_four_bits_starts_from_the_tuned_model_and_needs_that_run_no_more(tuned, tmp_path):
    gentle = tuned("int4")
    first = shutil.copytree(gentle.run.folder, tmp_path / "first")
    pairs = {
        "prompt": ["Name a tree.", "Name a bird."],
        "chosen": ["a", "b"],
        "rejected": ["c", "d"],
    }
    model = {"pretrained": str(first), "lora": {"rank": 12}, "quantize": "int4"}
    changes = {"task": "preference", "model": model, "optimizer.learning_rate": 1e-9}
    train(tmp_path / "dpo", changes | {"training.steps": 1}, train=pairs)
    shutil.rmtree(first)
    run = train(tmp_path / "dpo", changes | {"training.steps": 2}, train=pairs)
    assert run.evaluate(pairs)["margin"] == pytest.approx(0, abs=1e-4)
    run.export("whole", "hf")
    gentle.assert_kept(gentle.losses.in_transformers("whole"))


@pytest.mark.parametrize("way", ["a lower rank", "an export"])
def test_a_merge_that_is_quantised_again_keeps_the_update(tuned, tmp_path, way):
    """A larger update, since these draws move a weight by a whole step of int4."""
    gentle = tuned("int4")
    run = untrained(gentle.run, start := tmp_path / "bold", share=20)
    bold = gentle._replace(after=run.evaluate(DATA)["loss"])
    if way == "an export":
        run.export(start := tmp_path / "whole", "hf")
    model = {"pretrained": str(start), "lora": {"rank": 2}, "quantize": "int4"}
    bold.assert_kept(gentle.losses.at_the_start_of(**model))


@pytest.mark.parametrize("scheme", ["int4", "int8"])
def test_a_partly_frozen_run_saves_the_matrices_that_it_held(base, tmp_path, scheme):
    model = {"pretrained": base, "freeze": ["layers/0"], "quantize": scheme}
    run = train(tmp_path / "run", CAUSAL | {"model": model, "training.steps": 1})
    losses, loss = Losses(run, DATA), run.evaluate(DATA)["loss"]
    run.export("whole", "hf")
    for folder in (run.folder / "model", "whole"):
        assert losses.in_transformers(folder) == pytest.approx(loss, abs=1e-3)
    paths = [f"backbone/blocks/layers/{layer}/mlp/up/kernel" for layer in (0, 1)]
    saved, original = (
        Pretrained.open(each).state_dict.load("causal_lm") for each in ("whole", base)
    )
    assert [saved[path].dtype.name for path in paths] == ["bfloat16", "float32"]
    assert (saved[paths[0]].read() != original[paths[0]].read()).mean() > 0.5


@pytest.mark.llama_cpp
def test_f16_keeps_a_gentle_change_to_every_weight(base, tmp_path):
    model = {"pretrained": base}
    run = train(tmp_path / "run", CAUSAL | {"model": model, "optimizer.learning_rate": 3e-7})
    losses = Losses(run, DATA)
    gentle = Tuned(run, losses, losses.at_the_start_of(**model), run.evaluate(DATA)["loss"])
    run.export(tmp_path / "model.gguf", "gguf")
    gentle.assert_kept(losses.in_llama_cpp(tmp_path / "model.gguf"))


def test_a_float32_base_that_training_held_in_bfloat16_gets_the_gain(tmp_path):
    model = {"pretrained": write_base(tmp_path / "weights", torch.float32), "lora": {}}
    changes = {"model": model, "optimizer.learning_rate": 2e-5, "data.validation": DATA}
    changes |= {"hardware.precision": "bfloat16", "training.evaluate_every": 30}
    run = train(tmp_path / "run", CAUSAL | changes)
    losses, scored = Losses(run, DATA), run.summary["validation"]["loss"]
    run.export("whole", "hf")
    before, after = (losses.in_transformers(each) for each in (model["pretrained"], "whole"))
    assert before - after > 0.9 * (before - scored) > 0
    assert after == pytest.approx(run.evaluate(DATA)["loss"], abs=1e-4)


def test_a_regression_on_a_bfloat16_base_keeps_its_units(tmp_path):
    from transformers import AutoTokenizer

    folder = tiny.tiny_folder(tmp_path / "weights", "distilbert")
    tiny.tiny_model("distilbert", "masked_lm").bfloat16().save_pretrained(folder)
    texts = reviews(8)[0]
    changes = {"task": "regression", "model": {"pretrained": str(folder), "lora": {}}}
    years = {"text": texts, "label": (2003.0 + np.arange(8) % 3).tolist()}
    run = train(tmp_path / "run", changes | {"training.steps": 1}, train=years)
    run.export("whole", "hf")
    model = tiny.auto_class("distilbert", "regression").from_pretrained("whole")
    rows = AutoTokenizer.from_pretrained("whole")(texts, padding=True, return_tensors="pt")
    found = model(**rows).logits.detach().float().numpy().ravel()
    np.testing.assert_allclose(found, np.ravel(run.predict({"text": texts})), atol=0.01, rtol=0)


def assert_caught(run, form, problem, **options):
    before = set(Path().rglob("*"))
    with pytest.raises(JaxtrainError, match=f"not the trained model.*{problem}.*(Use|use) "):
        run.export("out", form, **options)
    assert set(Path().rglob("*")) == before


def to_nearest(total, dtype):
    return total.astype(dtype)


def test_a_merge_that_rounds_to_the_nearest_is_caught(tuned, monkeypatch):
    monkeypatch.setattr(merge, "round_stochastically", to_nearest)
    assert_caught(tuned(None).run, "hf", r"holds [1-6]\d% of the adapter's update")


@pytest.mark.parametrize(("scheme", "kind"), [(None, "f16"), ("int4", "q8_0")])
def test_gguf_keeps_what_its_nearest_step_would_not(tuned, monkeypatch, tmp_path, scheme, kind):
    run = untrained(tuned(scheme).run, tmp_path / "gentler", share=0.1 if kind == "f16" else 0.3)
    run.export("honest.gguf", "gguf", type=kind)
    monkeypatch.setattr(gguf_file, "round_stochastically", to_nearest)
    monkeypatch.setattr(gguf_file, "dither", lambda draws, shape: 0)
    assert_caught(run, "gguf", "% of the adapter's update", type=kind)


def dropped(tensors, part):
    return {name: tensor for name, tensor in tensors.items() if part not in name}


def transposed(tensors, part):
    return {n: t.rearranged(np.transpose) if part in n else t for n, t in tensors.items()}


@pytest.mark.parametrize(
    ("form", "fault", "part", "problem"),
    [
        ("hf", dropped, "1.mlp.up_proj", "lack model.layers.1.mlp.up_proj"),
        ("hf", dropped, "lm_head", "lacks head/embedding"),
        ("hf", transposed, "1.mlp.up_proj", "1/mlp/up/kernel differs"),
        ("peft", transposed, "0.self_attn.k_proj", "0/attention/key/kernel"),
        ("gguf", dropped, "1.ffn_up", "lacks backbone/blocks/layers/1/mlp/up"),
        ("gguf", transposed, "0.attn_output", "0/attention/output/kernel differs"),
    ],
)
def test_a_wrong_tensor_is_caught(tuned, monkeypatch, form, fault, part, problem):
    run, write, translate = tuned("int4").run, saving.write_tensors, Translation.tensors
    monkeypatch.setattr(saving, "write_tensors", lambda file, t: write(file, fault(t, part)))
    monkeypatch.setattr(Translation, "tensors", lambda *given: fault(translate(*given), part))
    assert_caught(run, form, problem)


@pytest.mark.parametrize("form", ["hf", "peft", "gguf"])
def test_the_wrong_base_is_caught(tuned, monkeypatch, tmp_path, form):
    run, other = tuned(None).run, Pretrained.open(write_base(tmp_path / "other", noise=0.03))
    for module in (export, gguf_export):
        monkeypatch.setattr(module, "base_of", lambda adapter: other)
    assert_caught(run, form, "embedding differs by [23]")


def test_right_weights_with_a_wrong_setting_are_caught(tuned, monkeypatch):
    run, write = tuned(None).run, saving.files.write_json
    monkeypatch.setattr(saving.files, "write_json", lambda f, c: write(f, c | {"rms_norm_eps": 1}))
    assert_caught(run, "hf", "outputs of backbone/blocks/layers/0 differ")


TEXTS, LABELS = reviews(4)
ROWS = {
    "classification": {"text": TEXTS, "label": LABELS},
    "token_classification": {"tokens": [["a", "b"]] * 2, "tags": [["O", "B-X"]] * 2},
    "question_answering": {
        "question": ["a"],
        "context": ["b c"],
        "answers": [{"text": ["c"], "answer_start": [2]}],
    },
    "masked_lm": {"text": TEXTS},
    "causal_lm": {"text": TEXTS},
    "embedding": {"anchor": TEXTS, "positive": TEXTS[::-1]},
    "seq2seq": {"text": TEXTS, "target": LABELS},
    "speech_recognition": {"path": ["a.wav", "b.wav"], "sentence": ["a", "b"]},
}


def saved_untrained(family, task, lora):
    """A `model/` on a bfloat16 base, with made-up changes to all that would train."""
    rows, base, folder = ROWS[task], Path("weights").absolute(), Path("model")
    hears = task == "speech_recognition"
    (encoder_decoders.folder_of if hears else tiny.tiny_folder)(base, family)
    tensors = open_tensors(base / "model.safetensors")
    narrow = {n: Tensor.of(t.read().astype(jnp.bfloat16)) for n, t in tensors.items()}
    write_tensors(base / "model.safetensors", narrow)
    for name, hertz in (("a", 200), ("b", 900)):
        recorded(Path(f"{name}.wav"), tone(hertz, 0.5))
        Image.new("RGB", (16, 16), hertz % 256).save(f"{name}.png")
    if family in tiny.VISION:
        rows = {"image": ["a.png", "b.png"], "label": ["a", "b"]}
    lines = (dict(zip(rows, row, strict=True)) for row in zip(*rows.values(), strict=True))
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, lines)))
    changes = {"task": task, "model": {"pretrained": str(base), "lora": lora}}
    changes |= {"data.train": "rows.jsonl"} | ({"data.language": "fr"} if hears else {})
    config, random = settings("unused", changes), np.random.default_rng(0)
    source = find_source(config, None)
    encoder = prepare(config, source.task, source.needs()).encoder
    model = Model(source, encoder, 0)
    changed = {
        p: model.read(p) + random.normal(0, 0.01, s.shape) for p, s in model.trainable.items()
    }
    source.save(folder, {p: Tensor.of(w.astype(np.float32)) for p, w in changed.items()}, encoder)
    encoder.save(folder)
    (folder / CARD).write_text(ModelCard.of(config, config.model, 0, _PLAN).model_dump_json())
    return jaxtrain.load(folder)


@pytest.mark.parametrize(
    ("family", "task", "lora"),
    [
        ("deberta-v2", "token_classification", {}),
        ("bert", "question_answering", {}),
        ("modernbert", "masked_lm", {}),
        ("mpnet", "embedding", {}),
        ("t5", "seq2seq", {}),
        ("whisper", "speech_recognition", {}),
        ("convnext", "classification", {}),
        ("resnet", "classification", None),
    ],
)
def test_each_kind_of_model_is_checked(monkeypatch, family, task, lora):
    run, write = saved_untrained(family, task, lora), saving.write_tensors
    run.export("honest", "hf")
    if lora is not None:

        def of_zeros(file, tensors):
            last = max(name for name in tensors if len(tensors[name].shape) == 2)
            write(file, tensors | {last: Tensor.of(0 * tensors[last].read())})

        monkeypatch.setattr(saving, "write_tensors", of_zeros)
        assert_caught(run, "hf", "differs by 100")


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    return train(tmp_path_factory.mktemp("digits"), {"training.steps": 1})


def test_stablehlo_says_which_jax_it_is_for(digits, cli):
    said = cli(f"export {digits.folder} --format stablehlo --out model.stablehlo")
    assert f"This file is for jax {jax.__version__}." in said


def test_stablehlo_with_other_weights_is_caught(digits, monkeypatch):
    real = jax.export.export

    def of_another_model(function, **options):
        return real(jax.jit(lambda x: function(x * 1.1)), **options)

    monkeypatch.setattr(jax.export, "export", of_another_model)
    assert_caught(digits, "stablehlo", "its outputs differ")


def test_stablehlo_of_over_two_gigabytes_is_refused_before_a_weight_is_read(digits, monkeypatch):
    card = shutil.copytree(digits.folder / "model", Path("large")) / CARD
    described = json.loads(card.read_text())
    described["model"]["hidden"] = [24_000, 24_000]
    card.write_text(json.dumps(described))
    card.with_name(SEAL).unlink()
    monkeypatch.setattr(export, "free_host_memory", lambda: 10**12)
    with pytest.raises(UserError, match=r"allows 2\.0 GB of weights, and this model has 2\.3 GB"):
        jaxtrain.load("large").export("out", "stablehlo")
    assert not Path("out").exists()
