"""The real programs lower for a v5e. That refuses a kernel's bad tiles and operations that a TPU
lacks, and says nothing of memory or time."""

from dataclasses import replace

import jax
import optax
import pytest
from jax.experimental.pallas.ops.tpu import splash_attention

from jaxtrain.kernels import fused
from jaxtrain.tasks import TASKS
from tests.run.lowering import planned_for
from tests.run.narrow import HEADS_OF_64, KINDS, config_of

pytestmark = pytest.mark.tpu_lowering
on_1_and_8 = pytest.mark.parametrize(("target", "devices"), [("v5e-1", 1), ("v5e-8", 8)])

BOTH_PASSES = {"fwd", "dkv"}
WITHOUT_SPLASH = {
    **dict.fromkeys(("mlp", "cnn", "vgg16", "lstm", "custom", "frozen vit"), "no attention"),
    **dict.fromkeys(("deberta-v2", "t5"), "a bias on the scores"),
    "vit": "its patches are no multiple of 128",
}
# Products that are float32 on purpose, by a function that asks for them.
IN_FLOAT32 = {
    "pairs": {"ClassifierHead.__call__"},
    "modernbert": {"pooled"},
    "embedding": {"pooled", "_WholeStep.filled", "_WholeStep.loss"},
    "t5": {"RelativeBias.__call__"},
    "whisper": {"log_mel"},
}
# The step is the TPU's own: the CPU convolves by matrix products. Quantised weights stay narrow.
MARKS = dict.fromkeys(("cnn", "vgg16"), "stablehlo.convolution")
MARKS |= {"int8": "tensor<128x128xi8>", "dpo in int4": "tensor<64x128xui8>"}
ROW_SUMS = {"_splash_attention", "_splash_attention_bwd"}
"""Splash's backward pass starts with a float32 dot product for each query."""


def own_loss(model, batch):
    labels = batch["targets"].reshape(-1).astype("int32")
    return optax.softmax_cross_entropy_with_integer_labels(model(batch["inputs"]), labels)


def planned(kind, folder, target="v5e-1", changes=None, loss=own_loss):
    # As `init` and the shipped configs set it, since Splash has no dropout.
    common = {"model.attention_dropout": 0} if KINDS[kind][0] in HEADS_OF_64 else {}
    config = config_of(kind, folder, common | (changes or {}))
    return planned_for(target, config, loss if kind == "custom" else None)


def train_step(*arguments, **named):
    return planned(*arguments, **named).step.largest()[0].compiled


def assert_suits_a_tpu(program, devices, kind):
    assert program.devices == devices
    assert program.host_calls == set()
    allowed = IN_FLOAT32.get(kind, set())
    wide = {callers for dtype, callers in program.large_products if dtype != "bfloat16"}
    others = [each for each in wide if allowed.isdisjoint(each) and each[0] not in ROW_SUMS]
    assert not others, str(others)
    # Float32 takes six passes and bfloat16 one, but for those row sums.
    rounded = {(True, False)} if "dkv" in program.splash else set()
    assert program.precisions <= {(True, True), (False, False)} | rounded
    assert "bfloat16" in dict(program.large_products)


def test_no_task_is_left_out():
    assert {changes.get("task", "classification") for _, changes in KINDS.values()} == set(TASKS)


@pytest.mark.product
@on_1_and_8
@pytest.mark.parametrize("kind", KINDS)
def test_the_train_step(tmp_path, kind, target, devices):
    step = train_step(kind, tmp_path, target)
    assert_suits_a_tpu(step, devices, kind)
    assert step.splash == (set() if kind in WITHOUT_SPLASH else BOTH_PASSES)
    assert MARKS.get(kind, "") in step.text


@pytest.mark.product
@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {"hardware.sharding": "fsdp", "hardware.tensor_parallel": 2}),
        ("gemma2", {"hardware.remat": True, "hardware.microbatch_size": 8}),
        ("int8", {"hardware.remat": True}),
        ("distilbert", {"training.ema": 0.99, "optimizer.layer_decay": 0.8}),
        ("vit", {"data.augment": ["flip", "resized_crop", "rotate", "color", "erase", "cutmix"]}),
        ("cnn", {"data.augment": ["flip", "crop", "mixup"]}),
    ],
)
def test_the_step_with_other_settings(tmp_path, kind, changes):
    step = train_step(kind, tmp_path, "v5e-8", changes)
    assert_suits_a_tpu(step, 8, kind)
    assert step.splash == (set() if kind in WITHOUT_SPLASH else BOTH_PASSES)


@on_1_and_8
def test_a_frozen_backbones_pass(tmp_path, target, devices):
    [features] = planned("frozen vit", tmp_path, target).evaluator.programs()
    assert features.name.startswith("features")
    assert_suits_a_tpu(features.compiled, devices, "frozen vit")


def test_a_window_and_a_soft_cap_reach_the_kernel(tmp_path, monkeypatch):
    made, make = set(), splash_attention.make_splash_mha_single_device

    def noting(mask, **named):
        made.add((type(mask.masks[0]), named["attn_logits_soft_cap"]))
        return make(mask, **named)

    monkeypatch.setattr(splash_attention, "make_splash_mha_single_device", noting)
    assert train_step("gemma2", tmp_path).splash == BOTH_PASSES
    assert made == {(splash_attention.LocalMask, 1.5), (splash_attention.CausalMask, 1.5)}


@pytest.mark.product
@on_1_and_8
@pytest.mark.parametrize("kind", ["gpt2", "int8", "dpo in int4", "gemma2", "t5", "whisper"])
def test_scoring_and_generation(tmp_path, kind, target, devices):
    changes = {"data.validation": 0.25, "generation.samples": 2, "generation.max_new_tokens": 8}
    changes["hardware.remat"] = kind == "gemma2"  # Its blocks then loop, as a deep model's do.
    if KINDS[kind][1]["task"] == "causal_lm":  # Only a prompt has an answer.
        changes["data.target"] = "other"
    evaluator = planned(kind, tmp_path, target, changes).evaluator
    programs = evaluator.programs() + evaluator.answers.programs()
    for program in programs:
        assert_suits_a_tpu(program.compiled, devices, kind)
    splash = {each.name.split()[0].rstrip(","): each.compiled.splash for each in programs}
    assert splash["score"] == (set() if kind in WITHOUT_SPLASH else {"fwd"})
    # A new token is one query, which Splash does not take. Whisper's program encodes too.
    assert splash["generate"] == ({"fwd"} if kind == "whisper" else set())


# Each check can fail.


def test_a_kernel_with_bad_tiles_is_refused(tmp_path, monkeypatch):
    sizes = splash_attention.BlockSizes
    monkeypatch.setattr(splash_attention, "BlockSizes", lambda **n: replace(sizes(**n), block_q=4))
    with pytest.raises(ValueError, match="divisible by 8 and 128"):
        train_step("llama", tmp_path)


def test_a_step_that_loses_splash_is_seen(tmp_path):
    assert (
        train_step("distilbert", tmp_path, changes={"model.attention_dropout": 0.1}).splash == set()
    )


def test_float32_products_are_seen(tmp_path):
    step = train_step("llama", tmp_path, changes={"hardware.precision": "float32"})
    assert set(dict(step.large_products)) == {"float32"}


def test_a_kernel_that_is_given_float32_is_seen(tmp_path, monkeypatch):
    splash = fused._splash

    def widened(inputs, *given, **named):
        wide = fused.Inputs(*(x.astype("float32") for x in inputs[:3]), *inputs[3:])
        return splash(wide, *given, **named).astype(inputs.query.dtype)

    monkeypatch.setattr(fused, "_splash", widened)
    with pytest.raises(AssertionError, match="query, key and value"):
        assert_suits_a_tpu(train_step("llama", tmp_path), 1, "llama")


def test_a_kernel_that_multiplies_in_six_passes_is_seen(tmp_path, monkeypatch):
    monkeypatch.setattr(fused, "_in_one_pass", fused._over_rows)
    with pytest.raises(AssertionError, match="Splash's own products"):
        assert_suits_a_tpu(train_step("llama", tmp_path), 1, "llama")


def test_a_call_to_foreign_code_is_seen(tmp_path):
    def foreign(model, batch):
        mask = jax.ffi.ffi_call("elsewhere", jax.typeof(batch["mask"]))(batch["mask"])
        return own_loss(model, batch) * mask

    assert train_step("custom", tmp_path, loss=foreign).host_calls == {"elsewhere"}


def test_a_call_to_the_host_is_refused(tmp_path):
    def printing(model, batch):
        jax.debug.callback(print, batch["mask"])
        return own_loss(model, batch)

    with pytest.raises(ValueError, match="different from the lowering platform"):
        train_step("custom", tmp_path, loss=printing)
