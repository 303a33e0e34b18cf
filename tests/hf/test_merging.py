"""An adapter whose changes are smaller than a 16-bit base's steps outlasts the merge."""

import shutil
from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxtrain.hf.tensors import round_stochastically
from jaxtrain.loading.find import find_source
from jaxtrain.run_dir.formats import RunRecord
from jaxtrain.training import job, same_run
from tests.hf import tiny
from tests.run.runs import reviews, settings, train

TEXTS = {"text": reviews(8)[0]}


@pytest.mark.core
@pytest.mark.parametrize("dtype", [np.dtype(jnp.bfloat16), np.dtype(np.float16)])
@pytest.mark.parametrize("share", [0.0, 0.05, 0.3, 0.5, 0.9])
def test_rounding_gives_a_neighbour_and_is_right_on_average(dtype, share):
    random = np.random.default_rng(0)
    low = (random.uniform(0.01, 4, (301, 333)) * random.choice([-1, 1], (301, 333))).astype(dtype)
    high = (low.view(np.uint16) + np.uint16(1)).view(dtype)
    total = np.float32(low) + np.float32(share) * (np.float32(high) - np.float32(low))
    found = round_stochastically(total.copy(order="F"), dtype)
    assert found.dtype == dtype and ((found == low) | (found == high)).all()
    assert (found == high).mean() == pytest.approx(share, abs=0.005 * (share > 0))
    assert found.tobytes() == round_stochastically(total, dtype).tobytes()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    torch, folder = pytest.importorskip("torch"), tmp_path_factory.mktemp("merging")
    base = tiny.tiny_folder(folder / "base", "llama")
    tiny.tiny_model("llama", "causal_lm").to(torch.bfloat16).save_pretrained(base)
    changes = {"task": "causal_lm", "model": {"pretrained": str(base), "lora": {"rank": 2}}}
    changes |= {"training.steps": 2, "optimizer.learning_rate": 2e-5}
    return train(folder / "run", changes, train=TEXTS)


def start_from(folder):
    config = settings(folder / "next", task="causal_lm", model={"pretrained": str(folder)})
    return find_source(config, None).base.files.folder


def changes(run, merged):
    """To all the weights: by the merge, and by peft's in float32, and that rounded to nearest."""
    torch, peft = pytest.importorskip("torch"), pytest.importorskip("peft")
    base = tiny.auto_class("llama", "causal_lm").from_pretrained(
        run.folder / "base", dtype=torch.float32
    )
    exact = peft.PeftModel.from_pretrained(base, run.folder / "model").merge_and_unload()
    before, after = (
        load_file(each / "model.safetensors") for each in (run.folder / "base", merged)
    )
    assert {tensor.dtype.name for tensor in after.values()} == {"bfloat16"}
    exact = {name: exact.state_dict()[name].numpy() for name in before}
    nearest = {name: tensor.astype(jnp.bfloat16) for name, tensor in exact.items()}
    return [
        np.concatenate(
            [(np.float64(each[name]) - np.float64(before[name])).ravel() for name in before]
        )
        for each in (after, exact, nearest)
    ]


@pytest.mark.parametrize("way", ["an earlier run", "an export", "a peft adapter"])
def test_the_merge_keeps_a_small_adapter(run, tmp_path, way):
    if way == "an earlier run":
        merged = start_from(run.folder)
    elif way == "an export":
        run.export(merged := tmp_path / "merged", "hf")
    else:
        run.export(tmp_path / "adapter", "peft")
        (tmp_path / "adapter" / "jaxtrain.json").unlink()
        merged = start_from(tmp_path / "adapter")
    found, exact, nearest = changes(run, merged)
    assert nearest @ exact / (exact @ exact) < 0.5
    assert found @ exact / (exact @ exact) == pytest.approx(1, abs=0.1)


def test_a_merge_says_where_it_writes_and_a_cached_one_says_nothing(
    run, tmp_path, monkeypatch, caplog
):
    monkeypatch.setenv("JAXTRAIN_CACHE", str(tmp_path))
    caplog.set_level("INFO", "jaxtrain")
    caplog.clear()
    merged, _ = start_from(run.folder), start_from(run.folder)
    (line,) = (line for line in caplog.messages if line.startswith("Merging"))
    assert line.endswith(str(merged))


def test_the_merge_keeps_a_small_change_to_a_weight_that_trained_whole(run, tmp_path):
    torch, peft = pytest.importorskip("torch"), pytest.importorskip("peft")
    folder, name = run.folder / "base", "lm_head.weight"
    base = tiny.auto_class("llama", "causal_lm").from_pretrained(folder, dtype=torch.float32)
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"])
    model = peft.get_peft_model(base, config)
    model.lm_head.modules_to_save["default"].weight.data *= 1.001  # Under half a step.
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    before, after = (
        np.float64(load_file(each / "model.safetensors")[name])
        for each in (folder, start_from(tmp_path))
    )
    assert (after / before).mean() == pytest.approx(1.001, abs=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("is_released", [False, True])
def test_a_later_run_continues_from_the_merge_that_it_started_from(
    run, tmp_path, monkeypatch, is_released
):
    """Also once the earlier run has moved, and its own copy of the merge is lost."""

    def go_on(earlier, steps):
        given = {"task": "causal_lm", "model": {"pretrained": str(earlier), "lora": {"rank": 2}}}
        return train(tmp_path / "next", given | {"training.steps": steps}, train=TEXTS)

    with monkeypatch.context() as patch:
        if is_released:  # The release rounds to the nearest, and its run.json does not say so.
            patch.setattr(same_run, "find_source", partial(find_source, rounding="nearest"))
            patch.setattr(job, "RunRecord", lambda rounding, **rest: RunRecord(**rest))
        base = go_on(run.folder, 1).folder / "base"
    started, _, nearest = changes(run, base)
    assert np.array_equal(started, nearest) == is_released

    shutil.rmtree(base)
    assert go_on(shutil.copytree(run.folder, tmp_path / "moved"), 2).summary["steps"] == 2
    np.testing.assert_array_equal(changes(run, base)[0], started)
