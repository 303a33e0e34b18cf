"""Fine-tuning tiny Hugging Face models, with transformers and peft as the judges."""

import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from jax import export
from PIL import Image

import jaxtrain
from jaxtrain.data.order import ExampleOrder
from tests.hf.tiny import auto_class, tiny_folder
from tests.run.runs import assert_same_run, records, reviews, train, train_until, weights

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

TEXTS, LABELS = reviews(40)
CHATS = [
    [{"role": "user", "content": text[:9]}, {"role": "assistant", "content": label * (1 + row % 3)}]
    for row, (text, label) in enumerate(zip(TEXTS, LABELS, strict=True))
]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    made = {}

    def folder(family, task=None, **settings):
        if (family, task) not in made:
            made[family, task] = tiny_folder(
                tmp_path_factory.mktemp(family), family, task, **settings
            )
        return str(made[family, task])

    return folder


def fine_tune(output, pretrained, changes=None, **arguments):
    common = {
        "model": {"pretrained": pretrained},
        "training.batch_size": 8,
        "optimizer.learning_rate": 3e-3,
    }
    return train(output, common | {"training.steps": 4} | (changes or {}), **arguments)


@pytest.fixture
def tuned_bert(shared_run, base, tmp_path, monkeypatch):
    """Copies a classifier of the reviews to a folder of `tmp_path`."""
    monkeypatch.chdir(tmp_path)

    def copy(name):
        shared_run(fine_tune, "shared", base("bert"), train=(TEXTS, LABELS))
        return jaxtrain.load(Path("shared").rename(tmp_path / name))

    return copy


def pytorch_losses(model, batch_for, steps=20):
    """The recipe of `TRACKED`, as transformers' Trainer would run it."""
    groups = [
        {
            "params": [p for p in model.parameters() if (p.ndim > 1) == decays],
            "weight_decay": 0.1 * decays,
        }
        for decays in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, lr=3e-3)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 3, steps)
    losses = []
    for step in range(steps):
        loss = model(**batch_for(ExampleOrder(40, 12, 0).at(step))).loss
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    return losses


TRACKED = {
    "model.dropout": 0.0,
    "training": {"steps": 20, "batch_size": 12},
    "optimizer.warmup": 3,
    "optimizer.weight_decay": 0.1,
    "logging.every": 1,
}


def test_a_packed_classifier_tracks_pytorchs_padded_losses(base, tmp_path):
    folder = base("bert", "classification", id2label={0: "bad", 1: "good"})
    fine_tune(tmp_path, folder, TRACKED, train=(TEXTS, LABELS))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def batch(rows):
        labels = torch.tensor([LABELS[row] == "good" for row in rows]).long()
        return {
            **tokenizer([TEXTS[row] for row in rows], padding=True, return_tensors="pt"),
            "labels": labels,
        }

    expected = pytorch_losses(auto_class("bert", "classification").from_pretrained(folder), batch)
    np.testing.assert_allclose([loss for _, loss, _ in records(tmp_path)], expected, atol=1e-3)


@pytest.mark.slow
def test_a_cpu_gives_a_large_transformer_passes_no_longer_than_it_needs(
    base, tmp_path, monkeypatch
):
    whole = fine_tune(tmp_path / "whole", base("gpt2"), TRACKED, train=(TEXTS, LABELS))
    monkeypatch.setattr("jaxtrain.training.planner._SMALL_MODEL_BYTES", 0)
    monkeypatch.setattr("jaxtrain.training.planner._AMPLE_TOKENS_PER_CORE", 1e-3)
    split = fine_tune(tmp_path / "split", base("gpt2"), TRACKED, train=(TEXTS, LABELS))
    assert split.summary["plan"]["microbatch_size"] == 1 < whole.summary["plan"]["microbatch_size"]
    np.testing.assert_allclose(records(split.folder), records(whole.folder), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "rows"),
    [
        ({"data.augment": ["flip", "mixup"]}, 3),
        ({"training.batch_size": 7}, 7),  # Any smaller pass would need filler.
        ({"model.freeze": "backbone"}, 9),  # Only the head runs.
    ],
)
def test_a_cpu_divides_a_step_of_pictures_evenly(base, tmp_path, monkeypatch, changes, rows):
    pictures = np.random.default_rng(0).integers(0, 255, (14, 20, 24, 3), np.uint8)
    data = pictures, LABELS[:14]
    changes = {"training.batch_size": 9, "logging.every": 1} | changes
    whole = fine_tune(tmp_path / "whole", base("vit"), changes, train=data)
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    monkeypatch.setattr("jaxtrain.training.planner._SMALL_MODEL_BYTES", 0)
    monkeypatch.setattr("jaxtrain.training.planner._AMPLE_TOKENS_PER_CORE", 1)
    split = fine_tune(tmp_path / "split", base("vit"), changes, train=data)
    assert split.summary["plan"]["microbatch_size"] == rows
    np.testing.assert_allclose(records(split.folder), records(whole.folder), atol=1e-4)


def test_chat_in_microbatches_tracks_pytorch_on_the_assistants_tokens(base, tmp_path):
    folder = base("qwen2")
    changes = TRACKED | {"task": "causal_lm", "hardware.microbatch_size": 4}
    run = fine_tune(tmp_path, folder, changes, train={"messages": CHATS})
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, pad_token="<|endoftext|>")

    def rendered(turns, **options):
        return tokenizer.apply_chat_template(turns, tokenize=False, **options)

    def batch(rows):
        encoded = tokenizer(
            [rendered(CHATS[row]) for row in rows], padding=True, return_tensors="pt"
        )
        labels = encoded.input_ids.masked_fill(encoded.attention_mask == 0, -100)
        for place, row in enumerate(rows):
            labels[
                place, : len(tokenizer.encode(rendered(CHATS[row][:1], add_generation_prompt=True)))
            ] = -100
        return {**encoded, "labels": labels}

    expected = pytorch_losses(auto_class("qwen2", "causal_lm").from_pretrained(folder), batch)
    np.testing.assert_allclose([loss for _, loss, _ in records(tmp_path)], expected, atol=1e-3)

    tuned = auto_class("qwen2", "causal_lm").from_pretrained(tmp_path / "model")
    assert tuned.lm_head.weight is tuned.model.embed_tokens.weight
    prompt = tokenizer(rendered(CHATS[0][:1], add_generation_prompt=True), return_tensors="pt")
    theirs = tuned.generate(**prompt, max_new_tokens=8, do_sample=False)[
        0, prompt.input_ids.shape[1] :
    ]
    assert run.generate(CHATS[0][0]["content"], max_new_tokens=8) == tokenizer.decode(
        theirs, skip_special_tokens=True
    )


def pipeline_probabilities(kind, folder, inputs, labels):
    scored = transformers.pipeline(kind, str(folder))(inputs, top_k=len(labels))
    return [[{s["label"]: s["score"] for s in row}[label] for label in labels] for row in scored]


@pytest.mark.slow
def test_train_the_head_then_unfreeze_and_the_pipeline_agrees(base, tmp_path):
    head = fine_tune(
        tmp_path / "head",
        base("distilbert"),
        {"model.freeze": "backbone", "training.steps": 10},
        train=(TEXTS, LABELS),
    )
    assert head.summary["parameters"]["trainable"] == 16 * 16 + 16 + 16 * 2 + 2
    still = fine_tune(
        tmp_path / "all", str(head.folder), {"optimizer.learning_rate": 1e-9}, train=(TEXTS, LABELS)
    )
    ours = still.predict(TEXTS, probabilities=True)
    np.testing.assert_allclose(ours, head.predict(TEXTS, probabilities=True), atol=1e-5)
    theirs = pipeline_probabilities(
        "text-classification", still.folder / "model", TEXTS, still.summary["labels"]
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-5)

    still.export(tmp_path / "text.stablehlo", "stablehlo")
    served = export.deserialize(bytearray((tmp_path / "text.stablehlo").read_bytes()))
    encoded = transformers.AutoTokenizer.from_pretrained(still.folder / "model")(
        TEXTS[:3], padding="max_length"
    )
    logits = served.call(np.int32(encoded.input_ids), np.int32(encoded.attention_mask))
    np.testing.assert_allclose(torch.tensor(np.array(logits)).softmax(-1), ours[:3], atol=1e-5)


@pytest.mark.product
@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_regression_on_pairs_leaves_a_model_that_speaks_the_users_units(base, tmp_path, family):
    table = {"first": TEXTS, "second": TEXTS[::-1], "label": [100.0 + len(text) for text in TEXTS]}
    run = fine_tune(
        tmp_path,
        base(family),
        {"task": "regression", "data.inputs": ["first", "second"]},
        train=table,
        test=table,
    )
    model = auto_class(family, "regression").from_pretrained(tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    theirs = [
        model(**tokenizer(a, b, return_tensors="pt")).logits.item()
        for a, b in zip(TEXTS, TEXTS[::-1], strict=True)
    ]
    np.testing.assert_allclose(run.predict(table), theirs, atol=1e-3)
    assert run.summary["test"]["mae"] == pytest.approx(
        np.abs(np.subtract(theirs, table["label"])).mean(), abs=1e-3
    )


@pytest.mark.slow
def test_lora_continues_exactly_and_its_adapter_and_merge_load(base, tmp_path):
    peft = pytest.importorskip("peft")
    source = shutil.copytree(base("bert"), tmp_path / "source")
    model = {"pretrained": str(source), "lora": {"rank": 2, "dropout": 0.1}}
    changes = {
        "model": model,
        "training": {"steps": 4, "batch_size": 8},
        "logging.every": 1,
        "optimizer.learning_rate": 0.01,
    }
    train(tmp_path / "straight", changes, train=(TEXTS, LABELS))
    train_until(2, tmp_path / "stopped", changes, train=(TEXTS, LABELS))
    shutil.rmtree(source)
    moved = (tmp_path / "stopped").rename(tmp_path / "moved")
    run = train(moved, changes, train=(TEXTS, LABELS))
    assert_same_run(tmp_path / "straight", moved)
    assert all(
        "lora" in name or "classifier" in name or "pooler" in name for name in weights(moved)
    )

    ours = run.predict(TEXTS, probabilities=True)
    adapted = peft.AutoPeftModelForSequenceClassification.from_pretrained(moved / "model").eval()
    encoded = transformers.AutoTokenizer.from_pretrained(moved / "model")(
        TEXTS, padding=True, return_tensors="pt"
    )
    np.testing.assert_allclose(ours, adapted(**encoded).logits.softmax(-1).detach(), atol=1e-5)
    run.export(tmp_path / "merged", "hf")
    merged = pipeline_probabilities(
        "text-classification", tmp_path / "merged", TEXTS, ["bad", "good"]
    )
    np.testing.assert_allclose(ours, merged, atol=1e-5)

    again = fine_tune(
        tmp_path / "again", str(moved), {"optimizer.learning_rate": 1e-9}, train=(TEXTS, LABELS)
    )
    np.testing.assert_allclose(again.predict(TEXTS, probabilities=True), ours, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["classification", "regression"])
def test_a_merged_export_reads_rows_as_its_run_does(base, tmp_path, task):
    table = {"stars": np.arange(40) % 5, "words": TEXTS, "label": 100 + np.arange(40) % 2}
    changes = {"model.lora": {"rank": 2}, "data.inputs": ["stars", "words"], "data.max_length": 20}
    run = fine_tune(tmp_path / "run", base("bert"), changes | {"task": task}, train=table)
    run.export(tmp_path / "merged", "hf")
    ours, exported = (
        each.predict(table, probabilities=task == "classification")
        for each in (run, jaxtrain.load(tmp_path / "merged"))
    )
    assert np.ptp(ours, axis=0).min() > 1e-3
    np.testing.assert_allclose(exported, ours, atol=5e-5)


def test_another_base_is_refused(base, tuned_bert):
    run = tuned_bert("run")
    with pytest.raises(jaxtrain.UserError, match=r"model\.pretrained: "):
        fine_tune(run.folder, base("distilbert"), train=(TEXTS, LABELS))


def test_token_classification_learns_and_tags_every_word(base, tmp_path):
    words = [text.split() for text in TEXTS]
    tags = [["B-mood" if len(word) > 1 else "O" for word in sentence] for sentence in words]
    changes = {
        "task": "token_classification",
        "training.steps": 60,
        "training.monitor": "f1",
        "optimizer.learning_rate": 0.02,
    }
    data = {"tokens": words, "label": tags}
    run = fine_tune(
        tmp_path,
        base("distilbert"),
        changes | {"model.dropout": 0.0, "training.evaluate_every": 60},
        train=data,
        validation=data,
    )
    assert run.summary["validation"]["f1"] == 1
    assert run.predict({"tokens": words}) == tags
    found = transformers.pipeline("ner", str(tmp_path / "model"), aggregation_strategy="first")(
        TEXTS[0]
    )
    assert [entity["entity_group"] for entity in found] == ["mood"]


def test_masked_language_modelling_lowers_perplexity_and_reloads(base, tmp_path):
    changes = {"task": "masked_lm", "training.steps": 20, "optimizer.learning_rate": 0.02}
    run = fine_tune(
        tmp_path, base("roberta"), changes, train={"text": TEXTS}, validation={"text": TEXTS}
    )
    perplexities = run.history["val_perplexity"]
    assert perplexities[-1] < perplexities[0] / 2
    assert run.evaluate({"text": TEXTS})["perplexity"] == pytest.approx(min(perplexities), rel=1e-4)
    assert len(transformers.pipeline("fill-mask", str(tmp_path / "model"))("a <mask>")) == 5


@pytest.mark.product
@pytest.mark.parametrize("family", ["vit", "resnet"])
def test_an_image_folder_trains_and_the_pipeline_agrees(base, tmp_path, family):
    random, files = np.random.default_rng(0), []
    for index in range(12):
        files.append(tmp_path / "pets" / ("cat", "dog")[index // 6] / f"{index:02}.png")
        files[-1].parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 255, (20, 24, 3), np.uint8)).save(files[-1])
    changes = {
        "data": {"train": str(tmp_path / "pets"), "augment": ["flip", "crop"], "validation": 0.3}
    }
    run = fine_tune(tmp_path / "run", base(family), changes)
    theirs = pipeline_probabilities(
        "image-classification", run.folder / "model", [str(f) for f in files], ["cat", "dog"]
    )
    np.testing.assert_allclose(
        run.predict(tmp_path / "pets", probabilities=True), theirs, atol=1e-4
    )
    for mistake in json.loads((run.folder / "mistakes.json").read_text()):
        assert mistake["image"] and Path(mistake["place"]) in files
        assert Path(mistake["place"]).parent.name == mistake["label"]


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, {"model.lora": {"rank": 2}}])
def test_the_best_is_read_from_the_model_when_its_checkpoint_is_lost(tmp_path, base, changes):
    def tune(steps):  # Its first score is its best, as none is better.
        more = {"training.steps": steps, "training.evaluate_every": 1, "training.monitor": "flat"}
        more["training.maximize"] = True
        data = {"train": (TEXTS, LABELS), "validation": (TEXTS[:8], LABELS[:8])}
        flat = {"flat": lambda targets, predictions: 1.0}
        return fine_tune(tmp_path, base("bert"), changes | more, metrics=flat, **data)

    tune(2)
    before = weights(tmp_path)
    shutil.rmtree(tmp_path / "checkpoints/1")
    assert tune(3).summary["model_step"] == 1
    for name, after in weights(tmp_path).items():
        np.testing.assert_array_equal(after, before[name])


def without_template(folder, copy):
    shutil.copytree(folder, copy)
    (copy / "chat_template.jinja").unlink()
    return str(copy)


def given_ids(run, asked):
    return run._predictor.task.prompter.given(asked, None, "prompt").ids


@pytest.mark.product
@pytest.mark.parametrize("is_pair", [False, True])
def test_one_turn_goes_through_the_template_that_rendered_the_texts(tmp_path, base, is_pair):
    tokenizer = transformers.AutoTokenizer.from_pretrained(base("llama", "causal_lm"))

    def render(turns, **options):
        return tokenizer.apply_chat_template(turns, tokenize=False, **options)

    prompts = [render(chat[:1], add_generation_prompt=True) for chat in CHATS]
    data = {"prompt": prompts, "completion": LABELS} if is_pair else {"text": [*map(render, CHATS)]}
    run = fine_tune(tmp_path, base("llama", "causal_lm"), {"task": "causal_lm"}, train=data)
    assert given_ids(run, CHATS[0][:1]) == tokenizer.encode(prompts[0], add_special_tokens=False)
    assert given_ids(run, "good") == tokenizer.encode("good")
    assert given_ids(run, [{"role": "user", "content": prompts[0]}]) == given_ids(run, prompts[0])


@pytest.mark.slow
def test_transformers_lays_out_a_chat_as_a_run_without_a_template_did(tmp_path, base):
    start = without_template(base("llama", "causal_lm"), tmp_path / "start")
    changes, chat = {"task": "causal_lm"}, [*CHATS[0], CHATS[1][0]]
    lora = {"model.lora": {"rank": 2}}
    run = fine_tune(tmp_path / "a", start, changes | lora, train={"messages": CHATS})
    run.export(tmp_path / "hf", "hf")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")
    text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    assert tokenizer.encode(text, add_special_tokens=False) == given_ids(run, chat)
    later = fine_tune(tmp_path / "b", str(tmp_path / "hf"), changes, train={"messages": CHATS})
    assert later._predictor.encoder.inputs.layout == "plain"


@pytest.mark.slow
def test_the_saved_tokenizer_cuts_a_text_where_training_did(tmp_path, base):
    changes = {"data.max_length": 6, "model.lora": {"rank": 2}}
    run = fine_tune(tmp_path / "run", base("bert"), changes, train=(TEXTS, LABELS))
    run.export(tmp_path / "hf", "hf")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")
    ids = tokenizer(text := "a b c d e f good", truncation=True).input_ids
    assert ids == [*tokenizer(text).input_ids[:5], tokenizer.sep_token_id]
    longer = {"task": "masked_lm", "data.max_length": 12}
    fine_tune(tmp_path / "later", str(tmp_path / "hf"), longer, train={"text": TEXTS})
    assert (
        transformers.AutoTokenizer.from_pretrained(tmp_path / "later/model").model_max_length == 12
    )


@pytest.mark.slow
@pytest.mark.parametrize("family", ["roberta", "gpt2", "modernbert"])
def test_a_taggers_saved_tokenizer_splits_words_as_training_did(tmp_path, base, family):
    words = [text.split() for text in TEXTS]
    data = {"tokens": words, "label": [["X" if len(w) > 1 else "O" for w in s] for s in words]}
    run = fine_tune(tmp_path, base(family), {"task": "token_classification"}, train=data)
    before, after = map(
        transformers.AutoTokenizer.from_pretrained, (base(family), tmp_path / "model")
    )
    spaced = before([f" {word}" for word in words[0]], is_split_into_words=True).input_ids
    assert after(words[0], is_split_into_words=True).input_ids == spaced
    backend = run._predictor.encoder.inputs.tokens.backend
    assert backend.encode([f" {word}" for word in words[0]], is_pretokenized=True).ids == spaced


@pytest.mark.slow
def test_an_exported_adapter_is_never_laid_over_another_base(tmp_path, base, tuned_bert, caplog):
    other = tuned_bert("other").folder
    tune = partial(fine_tune, changes={"model.lora": {"rank": 2}}, train=(TEXTS, LABELS))
    run, out = tune(tmp_path / "run", base("bert")), tmp_path / "models/tuned"
    expected = run.predict(TEXTS, probabilities=True)
    run.export(out, "peft")
    assert "The adapter needs" in caplog.text
    shutil.copytree(other / "model", tmp_path / "models/base")
    np.testing.assert_array_equal(jaxtrain.load(out).predict(TEXTS, probabilities=True), expected)
    tune(tmp_path / "run", str(other), restart=True)
    with pytest.raises(jaxtrain.UserError, match="was trained on other weights"):
        jaxtrain.load(out).predict(TEXTS)
    shutil.rmtree(tmp_path / "models/base")
    shutil.copytree(tmp_path / "run.old-1/base", tmp_path / "models/base")
    np.testing.assert_array_equal(jaxtrain.load(out).predict(TEXTS, probabilities=True), expected)


def test_an_output_that_is_a_link_is_written_where_it_points(tmp_path, tuned_bert, monkeypatch):
    run = tuned_bert("run")
    (tmp_path / "drive/hf").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "drive/hf")
    with pytest.raises(jaxtrain.UserError, match="the working folder"):
        run.export(".", "hf")
    monkeypatch.chdir(tmp_path)
    for name in ("hf", "p.csv"):
        Path(name).symlink_to(f"drive/{name}")
    run.export("hf", "hf")
    run.predict_to_file(TEXTS, "p.csv")
    assert Path("drive/hf/config.json").is_file() and Path("drive/p.csv").is_file()


@pytest.mark.slow
def test_an_adapter_of_format_1_takes_the_base_that_was_copied_with_it(tmp_path, base):
    tune = partial(fine_tune, changes={"model.lora": {"rank": 2}}, train=(TEXTS, LABELS))
    expected = tune(tmp_path / "run", base("bert")).predict(TEXTS, probabilities=True)
    for name in ("model", "base"):
        shutil.copytree(tmp_path / "run" / name, tmp_path / "kept" / name)
    (tmp_path / "kept/model/checksums.json").unlink()
    config = json.loads((path := tmp_path / "kept/model/model_config.json").read_text())
    del config["jaxtrain"]["base_weights"]
    path.write_text(json.dumps(config))
    shutil.rmtree(tmp_path / "run")
    shutil.copytree(base("distilbert"), tmp_path / "run/base")
    found = jaxtrain.load(tmp_path / "kept/model").predict(TEXTS, probabilities=True)
    np.testing.assert_array_equal(found, expected)
