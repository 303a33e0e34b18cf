"""Runs whose frozen weights are in 8 or 4 bits, or whose values overflow float16."""

import shutil
from functools import partial

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxtrain
from jaxtrain import UserError
from tests.hf import tiny
from tests.kernels.test_quantized import rounded
from tests.run.runs import assert_same_run, assert_same_weights, records, reviews, train_until
from tests.run.runs import train as train_on_digits
from tests.run.test_accelerator_path import rehearsing, scanning

torch = pytest.importorskip("torch")

TEXTS = {"text": reviews(24)[0]}
LORA = {"task": "causal_lm", "model.lora": {}, "training.steps": 4, "training.batch_size": 8}
LORA |= {"optimizer.name": "sgd", "optimizer.learning_rate": 0.3, "logging.every": 1}


def on(base, changes=None):
    return {"model": {"pretrained": str(base)}} | LORA | (changes or {})


def train(output, changes, **arguments):
    return train_on_digits(output, changes, train=TEXTS, **arguments)


def edited(base, folder, edit):
    tensors = load_file(shutil.copytree(base, folder) / "model.safetensors")
    tensors = {name: np.ascontiguousarray(edit(name, tensor)) for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def round_matrices(scheme, name, tensor):
    return rounded(tensor.T, scheme).T if name.endswith("proj.weight") else tensor


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.tiny_folder(tmp_path_factory.mktemp("qwen2"), "qwen2", intermediate_size=72)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheme", "hardware", "devices"),
    [("int8", {}, 1), ("int4", {"remat": True, "sharding": "fsdp", "tensor_parallel": 2}, 4)],
)
def test_it_trains_as_a_base_with_the_rounded_weights_does(
    base, tmp_path, scheme, hardware, devices
):
    held = edited(base, tmp_path / "rounded", partial(round_matrices, scheme))
    plain = train(tmp_path / "plain", on(held))
    changes = on(base, {"model.quantize": scheme, "hardware": hardware})
    run = train(tmp_path / "quantised", changes, devices=devices)
    np.testing.assert_allclose(records(run.folder), records(plain.folder), atol=2e-5)
    assert_same_weights(run.folder, plain.folder, 2e-5)
    assert run.evaluate(TEXTS)["loss"] == pytest.approx(plain.evaluate(TEXTS)["loss"], abs=2e-5)
    assert run.generate("a b", max_new_tokens=8) == plain.generate("a b", max_new_tokens=8)


@pytest.mark.slow
def test_it_continues_and_its_merge_is_pefts_on_the_rounded_base(base, tmp_path):
    import peft
    import transformers

    changes = on(base, {"model.quantize": "int4"})
    train_until(2, tmp_path / "run", changes, train=TEXTS)
    run = train(tmp_path / "run", changes)
    assert_same_run(run.folder, train(tmp_path / "straight", changes).folder)

    run.export(tmp_path / "merged", "hf")
    load, ids = transformers.AutoModelForCausalLM.from_pretrained, torch.tensor([[5, 6, 7]])
    held = edited(base, tmp_path / "rounded", partial(round_matrices, "int4"))
    adapted = peft.PeftModel.from_pretrained(load(held), run.folder / "model")(ids).logits
    torch.testing.assert_close(adapted, load(tmp_path / "merged")(ids).logits, atol=1e-4, rtol=0)
    assert not torch.allclose(adapted, load(held)(ids).logits, atol=1e-3)
    whole = jaxtrain.load(tmp_path / "merged").evaluate(TEXTS)["loss"]
    assert whole == pytest.approx(run.evaluate(TEXTS)["loss"], abs=2e-5)


def test_it_is_named_when_a_model_does_not_fit_and_refused_where_nothing_is_frozen(base, tmp_path):
    with pytest.raises(UserError, match=r"model\.quantize: int8 or int4, which changes the result"):
        train(tmp_path / "run", on(base, {"hardware.memory_limit": "10kB"}))
    with pytest.raises(UserError, match="quantize is for frozen weights"):
        train(tmp_path / "run", on(base, {"model.quantize": "int8", "model.lora": None}))
    stem = {"model.quantize": "int8", "model.lora": None, "model.freeze": ["stem"]}
    with pytest.raises(UserError, match="this model has none"):
        train(tmp_path / "run", on(base, stem))


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{"model.lora": None}, {"model.quantize": "int8"}])
def test_a_model_that_overflows_on_a_t4_keeps_its_float16_products(base, tmp_path, changes, caplog):
    def magnify(name, tensor):
        return tensor * (300 if "layers.0.mlp" in name else 1)

    changes = on(edited(base, tmp_path / "huge", magnify), changes | {"optimizer.clip_norm": 0.2})
    exact = train(tmp_path / "exact", changes)
    with rehearsing("t4"):
        train_until(2, tmp_path / "t4", changes, train=TEXTS)
        run = train(tmp_path / "t4", changes)
    assert run.summary["plan"]["precision"] == "float16"
    assert caplog.text.count("its largest values will be in float32") == 1
    losses = [[loss for _, loss, _ in records(each.folder)] for each in (run, exact)]
    np.testing.assert_allclose(*losses, atol=0.02)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jaxtrain.inference.predictor.native_precisions", lambda _: ["float16"])
        loss = jaxtrain.load(run.folder).evaluate(TEXTS)["loss"]
    assert loss == pytest.approx(exact.evaluate(TEXTS)["loss"], abs=0.02)


@pytest.mark.slow
def test_gemmas_unlike_layers_loop_in_four_bits_and_the_wide_range(tmp_path):
    import transformers

    def as_held(name, tensor):
        is_quantised = name.endswith("proj.weight") and "language_model" in name
        tensor = tensor * (300 if is_quantised and "layers.0.mlp" in name else 1)
        return rounded(tensor.T, "int4").T if is_quantised else tensor

    base = edited(tiny.tiny_folder(tmp_path / "gemma", "gemma3"), tmp_path / "huge", as_held)
    texts, changes = {"text": ["abcdefghijkl"] * 8}, {"model.quantize": "int4", "training.steps": 2}
    with rehearsing("t4"), scanning(True):
        run = train_on_digits(tmp_path / "run", on(base, changes), train=texts)
    plan = run.summary["plan"]
    assert (plan["precision"], plan["wide_range"], plan["scan"]) == ("float16", True, True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    ids = torch.tensor([[*tokenizer(texts["text"][0]).input_ids, tokenizer.eos_token_id]])
    theirs = transformers.AutoModelForCausalLM.from_pretrained(base)(ids, labels=ids).loss.item()
    first, second = (loss for _, loss, _ in records(run.folder))
    assert first == pytest.approx(theirs, abs=0.02) and second < first
