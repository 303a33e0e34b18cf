"""Hub names, transformers folders and adapters, used with no run, against transformers itself."""

import csv
import json
import logging
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import jaxtrain
from jaxtrain import UserError
from jaxtrain.cli.main import run as command
from tests.hf import encoder_decoders, tiny
from tests.run.runs import on_devices

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

TEXTS = ["a fine day", "so bad", "what 2 do", "never again", "ok", "a b c d e f"]
LOW, MIDDLE, HIGH = tiny.LABELS


@pytest.fixture(autouse=True)
def _one_device(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with on_devices(1), torch.no_grad():
        yield


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    def save(family, task, **settings):
        return str(tiny.tiny_folder(tmp_path_factory.mktemp(family), family, task, **settings))

    return save


@pytest.fixture(scope="module")
def classifier(saved):
    return saved("bert", "classification")


@pytest.fixture(scope="module")
def loaded(classifier):
    return jaxtrain.load(classifier)


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bare")
    tiny.tiny_model("bert", "classification").bert.save_pretrained(folder)
    tiny.write_preprocessor(folder, "bert")
    return str(folder)


@pytest.fixture
def cli(capsys):
    def call(line, status=0):
        capsys.readouterr()
        assert command(shlex.split(line)) == status
        return capsys.readouterr()[bool(status)]

    return call


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Leaves a folder in the hub's cache, as downloading `me/NAME` would."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def copy(folder, name):
        repository, commit = tmp_path / "hub" / f"models--me--{name}", "a" * 40
        shutil.copytree(folder, repository / "snapshots" / commit)
        (repository / "refs").mkdir()
        (repository / "refs" / "main").write_text(commit)

    return copy


def write_table(name, **columns):
    with Path(name).open("w", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])


def read_table(name):
    with Path(name).open(newline="") as file:
        return list(csv.DictReader(file))


def scores_of(results, labels=tiny.LABELS):
    by_label = [{each["label"]: each["score"] for each in row} for row in results]
    return np.array([[row[label] for label in labels] for row in by_label])


def pipeline_scores(folder, labels=tiny.LABELS, **options):
    pipeline = transformers.pipeline("text-classification", folder)
    return scores_of(pipeline(TEXTS, top_k=None, **options), labels)


def first_vectors(folder):
    model, tokenizer = (
        kind.from_pretrained(folder)
        for kind in (transformers.AutoModel, transformers.AutoTokenizer)
    )
    return model(**tokenizer(TEXTS, padding=True, return_tensors="pt"))[0][:, 0]


def test_the_commands_agree_with_the_pipeline(classifier, cli, tmp_path):
    expected, truth = pipeline_scores(classifier), [0, 1, 2, 2, 1, 0]
    write_table("a.csv", id=range(6), body=TEXTS, other=TEXTS[::-1], stars=truth)
    inputs = "--set data.inputs=body"
    cli(f"predict {classifier} a.csv --out p.csv --keep id --features {inputs}")
    rows = read_table("p.csv")
    assert [row["prediction"] for row in rows] == [tiny.LABELS[i] for i in expected.argmax(1)]
    found = [[float(row[f"probability_{label}"]) for label in tiny.LABELS] for row in rows]
    np.testing.assert_allclose(found, expected, atol=1e-5)
    vectors = [[float(row[f"feature_{i}"]) for i in range(16)] for row in rows]
    np.testing.assert_allclose(vectors, first_vectors(classifier), atol=1e-4)

    assert "--set data.target=VALUE" in cli(f"evaluate {classifier} a.csv {inputs}", 2)
    line = f"evaluate {classifier} --json {inputs} --set data.target=stars a.csv"
    assert json.loads(cli(line))["loss"] == pytest.approx(
        -np.log(expected[range(6), truth]).mean(), abs=1e-5
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.csv", "p.csv"]


def ids_read(folder, cells, **settings):
    run = jaxtrain.load(folder, settings={f"data.{key}": settings[key] for key in settings})
    source = run._open({"text": ["a"] * len(cells), "label": cells}, "data")
    encoder = run._predictor_for(source, targets=True).encoder
    return encoder.encode(source, targets=True)[0].column("targets").tolist()


@pytest.mark.parametrize(
    ("cells", "settings", "ids"),
    [
        ([2, 2], {}, [2, 2]),
        ([3, 1, 2], {}, [2, 0, 1]),
        (["HIGH", "High", " low", ""], {}, [2, 2, 0]),
        ([0, 1], {"labels": ["High", "low", "middle"]}, [2, 0]),
        (["good", "bad"], {"labels": ["bad", "fair", "good"]}, [2, 0]),
        ([[0, 0, 1], [1, 0, 0]], {}, [2, 0]),
    ],
)
def test_a_files_labels_are_matched_to_the_models(classifier, cells, settings, ids):
    assert ids_read(classifier, cells, **settings) == ids


@pytest.mark.parametrize(
    ("cells", "settings", "message"),
    [
        (["low", "great"], {}, "index 1: the label 'great' is not one of the model's"),
        ([0, 3], {}, "the label '3' is not"),
        ([0, -1], {}, "the label '-1' is not"),
        ([0.5, 1], {}, "the label '0.5' is not"),
        ([0, 1], {"labels": ["bad", "good"]}, "the model has no label 'bad'"),
        ([0, 1], {"labels": ["high", "fair", "low"]}, "the model has no label 'fair'"),
        ([0, 1], {"label_separator": "|"}, "gives each row one label"),
    ],
)
def test_labels_that_cannot_be_matched_are_refused(classifier, cells, settings, message):
    with pytest.raises(UserError, match=message):
        ids_read(classifier, cells, **settings)


def test_labels_that_are_numbers_repeats_or_absent(saved):
    def named(*labels):
        return saved("bert", "classification", id2label=dict(enumerate(labels)))

    stars = named("2", "1", "3")
    assert ids_read(stars, [1, 2]) == [1, 0]
    with pytest.raises(UserError, match="the label '0' is not"):
        ids_read(stars, [0, 1])
    birds = named("crane", "tench, Tinca tinca", "crane")
    assert jaxtrain.load(birds).summary["labels"][::2] == ["crane (0)", "crane (2)"]
    assert ids_read(birds, ["Tench", "crane (2)"]) == [1, 2]
    unnamed = jaxtrain.load(named("LABEL_0", "LABEL_1"))
    assert unnamed.summary == {"task": "classification", "labels": ["LABEL_0", "LABEL_1"]}


def test_one_model_serves_many_files_with_one_copy_of_its_weights(loaded, classifier):
    expected = pipeline_scores(classifier)
    np.testing.assert_allclose(loaded.predict(TEXTS, probabilities=True), expected, atol=1e-5)
    first = loaded._as_is._last
    loaded.predict(TEXTS[::-1])
    assert loaded._as_is._last is first
    pairs = {"premise": TEXTS, "hypothesis": TEXTS[::-1]}
    asked = [{"text": a, "text_pair": b} for a, b in zip(*pairs.values(), strict=True)]
    expected = scores_of(
        transformers.pipeline("text-classification", classifier)(asked, top_k=None)
    )
    np.testing.assert_allclose(loaded.predict(pairs, probabilities=True), expected, atol=1e-5)
    assert loaded._as_is._last.weights() is first.weights()


def test_the_module_needs_no_data(classifier):
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(classifier)
    tiny.assert_same_logits(jaxtrain.load(classifier).model, [theirs], "bert", "classification")


def test_several_labels_a_row(saved):
    folder = saved("distilbert", "classification", problem_type="multi_label_classification")
    expected, run = pipeline_scores(folder), jaxtrain.load(folder)
    np.testing.assert_allclose(run.predict(TEXTS, probabilities=True), expected, atol=1e-5)
    flags = np.eye(6, 3, dtype=int)
    loss = -np.log(np.where(flags, expected, 1 - expected)).mean()
    columns = {"text": TEXTS, "High": flags[:, 2], LOW: flags[:, 0], MIDDLE: flags[:, 1]}
    assert run.evaluate(columns)["loss"] == pytest.approx(loss, abs=1e-5)
    listed = ids_read(folder, ["HIGH|low", "middle"], label_separator="|")
    assert listed == [[1, 0, 1], [0, 1, 0]]


def test_one_output_is_a_quantity_in_its_own_units(saved):
    folder = saved("roberta", "classification", id2label={0: "LABEL_0"})
    expected = pipeline_scores(folder, ["LABEL_0"], function_to_apply="none")[:, 0]
    run, truth = jaxtrain.load(folder), np.arange(6.0) * 10
    np.testing.assert_allclose(run.predict(TEXTS), expected, atol=1e-4)
    assert run.evaluate(TEXTS, truth)["mae"] == pytest.approx(np.abs(truth - expected).mean(), 1e-4)
    with pytest.raises(UserError, match="--task regression"):
        jaxtrain.load(folder, task="classification").predict(TEXTS)


def test_tags(saved):
    tags = ["O", "B-PER", "I-PER"]
    folder = saved("bert", "token_classification", id2label=dict(enumerate(tags)))
    found = transformers.pipeline("token-classification", folder)(TEXTS, ignore_labels=[])
    expected = [[t["entity"] for t in row if not t["word"].startswith("##")] for row in found]
    run = jaxtrain.load(folder)
    assert run.predict(TEXTS) == expected
    lower = [[tag.lower() for tag in row] for row in expected]
    assert run.evaluate({"tokens": [t.split() for t in TEXTS], "ner_tags": lower})["accuracy"] == 1
    with pytest.raises(UserError, match=r"no trained head for classification.*token_class"):
        jaxtrain.load(folder, task="classification").predict(TEXTS)


def test_questions_need_no_answers(saved):
    folder, question = saved("distilbert", "question_answering"), "who ?"
    contexts = ["a b c d e f g", "1 2 3 4 5", "x y z"]
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(folder)
    tokenizer, expected = transformers.AutoTokenizer.from_pretrained(folder), []
    for context in contexts:
        output = model(**tokenizer(question, context, return_tensors="pt"))
        words = context.split()
        starts, ends = (
            x[0, -len(words) - 1 : -1] for x in (output.start_logits, output.end_logits)
        )
        spans = [(i, j) for j in range(len(words)) for i in range(j + 1)]
        first, last = max(spans, key=lambda span, a=starts, b=ends: a[span[0]] + b[span[1]])
        expected.append(" ".join(words[first : last + 1]))
    run, asked = jaxtrain.load(folder), {"question": [question] * 3, "context": contexts}
    assert list(run.predict(asked)) == expected
    assert run.evaluate(asked | {"answer": expected})["exact_match"] == 1


def test_pictures_in_a_folder_for_some_of_the_classes(saved, tmp_path):
    folder, random = saved("vit", "classification"), np.random.default_rng(0)
    paths = [tmp_path / "pictures" / name / "a.png" for name in ("High", "Low")]
    for path in paths:
        path.parent.mkdir(parents=True)
        Image.fromarray(random.integers(0, 256, (20, 24, 3), np.uint8)).save(path)
    processor = tiny.pillow_processor("ViTImageProcessor").from_pretrained(folder)
    pipeline = transformers.pipeline("image-classification", folder, image_processor=processor)
    expected, run = scores_of(pipeline([*map(Image.open, paths)])), jaxtrain.load(folder)
    np.testing.assert_allclose(run.predict("pictures", probabilities=True), expected, atol=1e-4)
    loss = -np.log(expected[[0, 1], [2, 0]]).mean()
    assert run.evaluate("pictures")["loss"] == pytest.approx(loss, abs=1e-4)


def continued(model, tokenizer, prompt):
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    written = model.generate(ids, max_new_tokens=5, do_sample=False)
    return tokenizer.decode(written[0, ids.shape[1] :], skip_special_tokens=True)


@pytest.mark.product
@pytest.mark.parametrize("has_template", [True, False])
def test_a_language_model_writes_as_transformers_does(tmp_path, cli, has_template):
    folder = tiny.tiny_folder(tmp_path / "model", "llama", vocab_size=257)
    if not has_template:
        (folder / "chat_template.jinja").unlink()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    expected = [continued(model, tokenizer, text) for text in TEXTS[:3]]
    assert cli(f"generate model --prompt '{TEXTS[0]}' --max-new-tokens 5") == expected[0] + "\n"
    settings = {"generation.max_new_tokens": 5, "training.metrics": ["exact_match"]}
    run = jaxtrain.load(folder, settings=settings)
    assert run.predict(TEXTS[:3]) == expected
    if has_template:
        scores = run.evaluate({"prompt": TEXTS[:3], "completion": [*expected[:2], "no"]})
        assert scores["exact_match"] == pytest.approx(2 / 3)
    else:
        ids = torch.tensor([[*tokenizer(TEXTS[0]).input_ids, tokenizer.eos_token_id]])
        loss = jaxtrain.load(folder).evaluate(TEXTS[:1])["loss"]
        assert loss == pytest.approx(float(model(ids, labels=ids).loss), abs=1e-4)


def test_an_encoder_and_decoder_needs_no_targets_to_write(tmp_path):
    folder, asked = tmp_path / "t5", [f"so: {text}" for text in TEXTS]
    model = encoder_decoders.folder_of(folder, "t5", **encoder_decoders.FLAN)
    expected = encoder_decoders.written_by_t5(
        model, folder, asked, max_new_tokens=4, use_cache=False
    )
    settings = {"data.prefix": "so: ", "data.inputs": "summary", "generation.max_new_tokens": 4}
    assert any(expected)
    assert jaxtrain.load(folder, settings=settings).predict({"summary": TEXTS}) == expected


@pytest.mark.slow
def test_a_masked_model_scores_as_a_run_that_has_not_moved(saved, publish):
    folder = saved("bert", "masked_lm")
    config = {"task": "masked_lm", "output": "run", "model": {"pretrained": folder}}
    config |= {"optimizer": {"learning_rate": 1e-12}, "training": {"steps": 1}}
    config |= {"data": {"max_length": 8}, "logging": {"tensorboard": False}}
    publish(jaxtrain.train(config, train=TEXTS * 4).folder / "model", "pushed")
    still = jaxtrain.load("me/pushed")  # It keeps its run's max_length.
    run = jaxtrain.load(folder, settings={"data.max_length": 8})
    assert run.evaluate(TEXTS * 4) == pytest.approx(still.evaluate(TEXTS * 4), 1e-5)
    with pytest.raises(UserError, match="no one prediction"):
        run.predict(TEXTS)
    vectors = run.predict(TEXTS[1:2], features=True)
    np.testing.assert_allclose(vectors, first_vectors(folder)[1:2], atol=1e-4)
    with pytest.raises(UserError, match="trained for masked_lm, not regression"):
        jaxtrain.load("run", task="regression")


def test_a_bare_backbone_gives_only_features(backbone, cli, caplog):
    caplog.set_level(logging.INFO, "jaxtrain")
    write_table("a.csv", text=TEXTS, label=[0, 1] * 3)
    cli(f"predict {backbone} a.csv --features --out f.csv")
    vectors = [[*map(float, row.values())] for row in read_table("f.csv")]
    np.testing.assert_allclose(vectors, first_vectors(backbone), atol=1e-4)
    for task in ("", "--task classification", "--task masked_lm", "--task question_answering"):
        assert "would be random" in cli(f"evaluate {backbone} a.csv {task}", 2)
    assert "would be random" in cli(f"predict {backbone} a.csv --out p.csv", 2)
    assert "a.csv: using text." in caplog.text and "new head" not in caplog.text


def test_a_sentence_transformer_gives_its_own_embedding(saved):
    library = pytest.importorskip("sentence_transformers")
    from scipy.stats import spearmanr

    folder = saved("bert", "masked_lm")  # As all-mpnet-base-v2 says that it is.
    modules = [("Transformer", ""), ("Pooling", "1_Pooling"), ("Normalize", "2_Normalize")]
    listed = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for n, (kind, path) in enumerate(modules)
    ]
    pooling = {"word_embedding_dimension": 16, "pooling_mode_mean_tokens": True}
    for name, content in {"modules.json": listed, "1_Pooling/config.json": pooling}.items():
        (path := Path(folder, name)).parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(content))
    expected, run = library.SentenceTransformer(folder).encode(TEXTS), jaxtrain.load(folder)
    rows = {"text": TEXTS, "year": range(2000, 2006)}
    np.testing.assert_allclose(run.predict(rows, features=True), expected, atol=1e-5)
    others, truth = np.roll(range(6), 1), [3, 1, 4, 1.5, 5, 2]
    pairs = {"sentence1": TEXTS, "sentence2": [TEXTS[i] for i in others], "score": truth}
    correlation = spearmanr(truth, (expected * expected[others]).sum(axis=1)).statistic
    assert run.evaluate(pairs)["spearman"] == pytest.approx(correlation)


def test_an_adapter_brings_its_own_head(backbone):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    base = transformers.AutoModelForSequenceClassification.from_pretrained(backbone)
    config = peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)
    model = peft.get_peft_model(base, config).eval()
    model.save_pretrained("adapter")
    tokenizer = transformers.AutoTokenizer.from_pretrained(backbone)
    logits = model(**tokenizer(TEXTS, padding=True, return_tensors="pt")).logits
    found = jaxtrain.load("adapter").predict(TEXTS, probabilities=True)
    np.testing.assert_allclose(found, logits.softmax(-1), atol=1e-5)

    base.config.problem_type = "regression"
    base.config.architectures = [type(base).__name__]
    base.config.save_pretrained("adapter")
    assert jaxtrain.load("adapter").summary["task"] == "regression"


def test_a_hub_name_is_read_from_the_hubs_cache(classifier, publish):
    publish(classifier, "mood")
    assert jaxtrain.load("me/mood").summary == {"task": "classification", "labels": tiny.LABELS}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("evaluate runs/frist", "no run folder at runs/frist. Did you mean 'runs/first'?"),
        ("evaluate rnus/first", "no run folder at rnus/first, and the hub"),
        ("evaluate ./first", "no run folder at ./first. Name the `output`"),
        ("evaluate MODEL", "Name the data to score"),
        ("evaluate MODEL a.csv --data a.csv", "named twice"),
        ("evaluate MODEL a.csv --task clasification", "it should be 'classification'"),
        ("evaluate MODEL a.csv --set optimizer.name=sgd", "optimizer.name is not a setting"),
        ("evaluate MODEL a.csv --set data.max_lenght=9", "Did you mean 'data.max_length'?"),
        ("evaluate MODEL a.csv --set generation.max_new_tokens=9", "a model that writes text"),
        ("evaluate MODEL a.csv --set training.metrics=bleu", "has no metric 'bleu'"),
        ("evaluate MODEL a.csv --set model.revision=v2", "is a folder"),
        ("generate MODEL --prompt a", "it writes no text"),
        ("export MODEL --format hf --out x", "is not a run"),
        ("export MODEL --format stablehlo --out x", "is not a run"),
        ("predict MODEL a.csv --out a.csv", "a.csv"),
    ],
)
def test_mistakes(classifier, cli, tmp_path, monkeypatch, line, message):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (tmp_path / "runs" / "first").mkdir(parents=True)
    (tmp_path / "runs" / "first" / "run.json").write_text("{}")
    write_table("a.csv", text=TEXTS, label=[0, 1] * 3)
    assert message in cli(line.replace("MODEL", classifier), 2)


def test_a_t4_holds_the_weights_in_16_bits(classifier, monkeypatch):
    monkeypatch.setenv("JAXTRAIN_REHEARSE", "t4")
    run = jaxtrain.load(classifier)
    found = run.predict(TEXTS, probabilities=True)
    np.testing.assert_allclose(found, pipeline_scores(classifier), atol=5e-3)
    weights = run._as_is._last.weights().values()
    assert {str(each.dtype) for each in weights if each.ndim > 1} == {"float16"}


def test_a_language_model_may_be_quantised(saved):
    folder = saved("gpt2", "causal_lm")
    plain, coarse = (
        jaxtrain.load(folder, settings={"model.quantize": scheme}).evaluate(TEXTS)["loss"]
        for scheme in (None, "int8")
    )
    assert 0 < abs(plain - coarse) < 0.02


@pytest.mark.hub
def test_published_models_answer_as_their_cards_do():
    mood = jaxtrain.load("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    assert mood.evaluate(["I love it.", "Dull and far too long."], [1, 0])["accuracy"] == 1
    tags = jaxtrain.load("dslim/bert-base-NER").predict(
        ["My name is Wolfgang and I live in Berlin"]
    )
    assert tags == [["O", "O", "O", "B-PER", "O", "O", "O", "O", "B-LOC"]]
