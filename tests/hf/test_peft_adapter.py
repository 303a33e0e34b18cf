"""Starting from an adapter that peft made. peft's own logits are the reference."""

import json
import shutil

import numpy as np
import pytest

from jaxtrain.errors import UserError
from jaxtrain.loading.find import find_source
from tests.hf import tiny
from tests.run.runs import records, reviews, settings, train, train_until


def peft_adapter(base, folder, family="llama", head="causal_lm", change=None, **options):
    """Saves a random adapter, and returns peft's model."""
    torch, peft = pytest.importorskip("torch"), pytest.importorskip("peft")
    labels = {} if head == "causal_lm" else {"num_labels": 3}
    torch.manual_seed(0)
    model = tiny.auto_class(family, head).from_pretrained(base, **labels)
    if change:
        change(model)
    options = {"r": 2, "lora_alpha": 3, "target_modules": ["q_proj", "down_proj"]} | options
    model = peft.get_peft_model(model, peft.LoraConfig(**options)).eval()
    for name, weight in model.named_parameters():
        if weight.requires_grad and "vision_tower" not in name:
            weight.data += 0.1 * torch.randn(weight.shape)
    model.save_pretrained(folder, save_embedding_layers=bool(change))
    return model


def edit_config(folder, **changes):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def source_of(folder, task="causal_lm", **model):
    return find_source(
        settings(folder / "run", task=task, model={"pretrained": str(folder), **model}), None
    )


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("peft")
    peft_adapter(tiny.tiny_folder(folder / "base", "llama"), folder / "start")
    return folder


def grow(model):
    model.resize_token_embeddings(tiny.VOCABULARY + 2, mean_resizing=False)


PATTERNS = {"rank_pattern": {"q_proj": 3}, "alpha_pattern": {r"1\.mlp\.down_proj": 7}}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("family", "head", "options"),
    [
        ("llama", "causal_lm", {"use_rslora": True, "change": grow, **PATTERNS}),
        ("gemma3", "causal_lm", {}),
        ("qwen2", "causal_lm", {"modules_to_save": ["embed_tokens", "norm"], "bias": "all"}),
        ("gpt2", "causal_lm", {"target_modules": ["c_attn", "attn.c_proj", "lm_head"]}),
        ("distilbert", "classification", {"target_modules": ["q_lin"], "task_type": "SEQ_CLS"}),
    ],
)
def test_the_merge_gives_pefts_logits(tmp_path, family, head, options):
    base = tiny.tiny_folder(tmp_path / "base", family)
    theirs = peft_adapter(base, tmp_path / "start", family, head, **options)
    merged = source_of(tmp_path / "start", head).base
    tiny.assert_same_logits(tiny.load(merged.name, head), [theirs], family, head)
    assert merged.labels == (["0", "1", "2"] if head == "classification" else None)


@pytest.mark.slow
def test_lora_trains_it_further_for_its_own_base_and_outlasts_it(tmp_path):
    torch, peft = pytest.importorskip("torch"), pytest.importorskip("peft")
    base, start = tiny.tiny_folder(tmp_path / "base", "phi3"), tmp_path / "start"
    options = {"target_modules": ["qkv_proj", "gate_up_proj"], "layers_to_transform": [1]}
    theirs = peft_adapter(base, start, "phi3", use_rslora=True, **options)
    texts = {"text": reviews(8)[0]}
    changes = {"model": {"pretrained": str(start), "lora": {"rank": 3}}, "task": "causal_lm"}
    changes |= {"training.steps": 2, "logging.every": 1, "optimizer.learning_rate": 1e-12}
    train_until(1, tmp_path / "run", changes, train=texts)
    original = tiny.auto_class("phi3", "causal_lm").from_pretrained(base)
    shutil.rmtree(base), shutil.rmtree(start)
    run = train(tmp_path / "run", changes, train=texts)

    assert len(records(run.folder)) == 2
    ours, ids = peft.PeftModel.from_pretrained(original, run.folder / "model"), [[5, 6, 7, 8]]
    found, expected = (model(torch.tensor(ids)).logits.detach() for model in (ours, theirs))
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("lora", "reason"),
    [({"rank": 1}, "below its rank of 2"), ({"targets": ["q_proj"]}, "leaves out its down")],
)
def test_lora_that_cannot_hold_it_starts_from_the_merge_and_says_so(made, caplog, lora, reason):
    assert source_of(made / "start", lora=lora).base.name == source_of(made / "start").base.name
    assert reason in caplog.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "use_dora.*merge_and_unload"),
        ({"a_later_setting": 4}, "a_later_setting"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern"),
        ({"base_model_name_or_path": None}, "names no base"),
        ({"base_model_name_or_path": "/gone"}, "adapter for /gone. Set base_model_name_or_path"),
        ({"num_hidden_layers": 1}, r"holds model\.layers\.1"),
        ({"intermediate_size": 20}, "wrong shape"),
    ],
)
def test_what_is_not_understood_is_refused(made, tmp_path, changes, message):
    start = shutil.copytree(made / "start", tmp_path / "start")
    if changes.keys() <= tiny.SETTINGS["llama"].keys():
        other = tiny.tiny_folder(tmp_path / "other", "llama", **changes)
        changes = {"base_model_name_or_path": str(other)}
    edit_config(start, **changes)
    with pytest.raises(UserError, match=message):
        source_of(start)


def test_pickled_weights_are_refused(made, tmp_path):
    start = shutil.copytree(made / "start", tmp_path / "start")
    (start / "adapter_model.safetensors").rename(start / "adapter_model.bin")
    with pytest.raises(UserError, match="never loads pickled"):
        source_of(start)
