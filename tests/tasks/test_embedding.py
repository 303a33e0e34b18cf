"""Embeddings, against sentence-transformers."""

import csv
import json
import shutil

import jax
import numpy as np
import pytest
import yaml
from scipy.stats import spearmanr

import jaxtrain
from jaxtrain import UserError
from jaxtrain.checkpoints.ownership import changed_files
from jaxtrain.cli.main import run as command
from jaxtrain.data.dataset import Dataset, Ragged
from jaxtrain.data.predictions import PredictionFile, Predictions
from jaxtrain.hf.pretrained import Pretrained
from jaxtrain.hf.sentence_files import sentence_settings
from jaxtrain.training.job import new_job
from jaxtrain.training.suggest import suggest_config
from tests.data.encoders.helpers import source, write_csv, write_jsonl
from tests.hf import tiny
from tests.run import runs
from tests.run.test_accelerator_path import rehearsing

torch = pytest.importorskip("torch")
st = pytest.importorskip("sentence_transformers")

STEPS, RATE = 3, 0.05


def examples(form, count, seed):
    """No two texts are alike. Anchors are short, as queries are."""
    random = np.random.default_rng(seed)

    def text(longest):
        return "".join(random.choice(list("abcdefgXYZ"), random.integers(4, longest)))

    rows = [{"anchor": text(7), "positive": text(30), "negative": text(30)} for _ in range(count)]
    if form == "scored":
        scores = np.linspace(0, 5, count).tolist()
        pairs = zip(rows, scores, strict=True)
        return [{"text1": r["anchor"], "text2": r["positive"], "score": s} for r, s in pairs]
    return [dict(list(row.items())[: 2 + (form == "triplets")]) for row in rows]


def texts_of(rows):
    return [[row[name] for row in rows] for name in rows[0] if name != "score"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """`plain` is a BERT for masked words, and `new` is as sentence-transformers saves it today."""
    from sentence_transformers.sentence_transformer.modules import Normalize

    folder = tmp_path_factory.mktemp("embedding")
    tiny.tiny_folder(folder / "plain", "bert", num_hidden_layers=1)
    model = st.SentenceTransformer(str(folder / "plain"))
    model.append(Normalize())
    model.max_seq_length = 24
    model.save(str(folder / "new"), create_model_card=False)
    for form in ("pairs", "triplets", "scored"):
        write_jsonl(folder / f"{form}.jsonl", examples(form, 13, 0))
        write_jsonl(folder / f"other_{form}.jsonl", examples(form, 11, 1))
    return folder


def settings(folder, form, changes=None):
    return {
        "task": "embedding",
        "model": {"pretrained": str(folder / "new"), "dropout": 0.0},
        "data.train": str(folder / f"{form}.jsonl"),
        "optimizer": {"name": "sgd", "learning_rate": RATE, "schedule": "constant"},
        "optimizer.clip_norm": None,
        "training": {"steps": STEPS, "batch_size": 13},
        "logging.every": 1,
    } | (changes or {})


def job_of(folder, form, changes=None):
    return new_job(runs.settings(folder / "unused", settings(folder, form, changes)), 1)


def loss_of(model, rows):
    from sentence_transformers.sentence_transformer import losses

    features = [model.preprocess(texts) for texts in texts_of(rows)]
    if "score" in rows[0]:
        scores = torch.tensor([row["score"] / 5 for row in rows])
        return losses.CosineSimilarityLoss(model)(features, scores)
    return losses.MultipleNegativesRankingLoss(model)(features, None)


def trained_by_them(folder, form):
    model = st.SentenceTransformer(str(folder / "new")).eval()
    optimizer, losses = torch.optim.SGD(model.parameters(), RATE), []
    for _ in range(STEPS):
        loss = loss_of(model, examples(form, 13, 0))
        losses.append(loss.item())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model, losses


def scored_by_them(model, rows):
    from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator

    found = {"examples": len(rows), "loss": loss_of(model, rows).item()}
    anchors, *others = texts_of(rows)
    if "score" in rows[0]:
        cosines = model.similarity_pairwise(model.encode(anchors), model.encode(others[0]))
        return found | {"spearman": spearmanr([row["score"] for row in rows], cosines).statistic}
    corpus = {text: text for texts in others for text in texts}
    relevant = {row["anchor"]: {row["positive"]} for row in rows}
    ranked = InformationRetrievalEvaluator({a: a for a in anchors}, corpus, relevant, mrr_at_k=[99])
    scores = ranked(model)
    return found | {"recall_at_1": scores["cosine_recall@1"], "mrr": scores["cosine_mrr@99"]}


@pytest.mark.product
@pytest.mark.parametrize(
    ("form", "hardware", "devices"),
    [
        ("pairs", {}, 1),
        ("scored", {"microbatch_size": 3}, 1),
        ("triplets", {"microbatch_size": 8, "sharding": "fsdp"}, 8),
    ],
)
def test_it_tracks_sentence_transformers(folder, tmp_path, form, hardware, devices):
    held_out = {"hardware": hardware, "data.test": str(folder / f"other_{form}.jsonl")}
    run = runs.train(tmp_path, settings(folder, form, held_out), devices=devices)
    theirs, losses = trained_by_them(folder, form)
    np.testing.assert_allclose([loss for _, loss, _ in runs.records(tmp_path)], losses, atol=1e-4)
    ours, start = runs.weights(tmp_path), runs.load_file(folder / "new" / "model.safetensors")
    assert ours.keys() == start.keys()
    assert max(np.abs(ours[name] - start[name]).max() for name in ours) > 100 * 1e-5
    for name, tensor in theirs[0].auto_model.state_dict().items():
        np.testing.assert_allclose(ours[name], tensor, atol=1e-5, err_msg=name)
    expected = scored_by_them(theirs, examples(form, 11, 1))
    assert run.summary["test"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_passes_loop_in_float16_on_a_t4(folder, tmp_path):
    changes = {"hardware": {"microbatch_size": 4, "remat": True}}
    with rehearsing("t4"):
        run = runs.train(tmp_path, settings(folder, "triplets", changes))
    assert run.summary["plan"]["precision"] == "float16"
    losses = [loss for _, loss, _ in runs.records(tmp_path)]
    np.testing.assert_allclose(losses, trained_by_them(folder, "triplets")[1], atol=0.005)


@pytest.mark.slow
def test_cached_vectors_have_the_dropout_of_the_pass_that_is_differentiated(folder):
    """The reference holds every pass in one differentiated function, and so caches nothing."""
    job = job_of(folder, "pairs", {"model.dropout": 0.3})
    step, batches = job.train_step("float32", remat=False), job.task.batches(job.data.train)
    passes = batches.step(0, batches.rows_per_step // 2 + 1).passes
    passes = [
        jax.tree.map(
            lambda x, y: np.pad(x, [(0, b - a) for a, b in zip(x.shape, y.shape, strict=True)]),
            each,
            passes[0],
        )
        for each in passes
    ]
    assert len(passes) == 2
    params = {path: read() for path, read in job.model.stored.items()}
    state = step.first_state(params, {}, np.uint32(0), np.float32(1), np.array([0, 9]))

    def loss(params):
        table = None
        for index, batch in enumerate(passes):
            table = step.preview(table, state._replace(params=params), {}, batch, index)
        return step.comparison.loss(table, batch)[0] / table.weights.sum()

    stacked = jax.tree.map(lambda *parts: np.stack(parts), *passes)
    after = tiny.quick_jit(step.in_passes)(state, {}, stacked, 2)
    for path, gradient in tiny.quick_jit(jax.grad(loss))(params).items():
        np.testing.assert_allclose(params[path] - after.params[path], gradient, atol=1e-5)


@pytest.mark.slow
def test_lora_continues_bit_for_bit_and_loads_there_as_it_is_or_merged(folder, tmp_path):
    changes = {"model.dropout": 0.1, "model.lora": {}, "optimizer.learning_rate": 1.0}
    changes |= {"training.batch_size": 8, "training.monitor": "spearman"}
    changes |= {"data.validation": str(folder / "other_scored.jsonl")}
    changes = settings(folder, "triplets", changes | {"hardware.microbatch_size": 9})
    straight = runs.train(tmp_path / "straight", changes)
    changes["checkpoint.mirror"] = str(tmp_path / "mirror")
    runs.train_until(1, tmp_path / "run", changes)
    shutil.rmtree(tmp_path / "run")
    run = runs.train(tmp_path / "run", changes)
    runs.assert_same_weights(run.folder, straight.folder)
    assert runs.records(run.folder) == runs.records(straight.folder)
    assert "Spearman" in (run.folder / "report.html").read_text()

    [texts, _] = texts_of(examples("pairs", 5, 2))
    with runs.on_devices(1):
        ours = run.predict(texts)
        assert run.evaluate() == pytest.approx(run.summary["validation"], abs=1e-5)
    assert np.abs(ours - st.SentenceTransformer(str(folder / "new")).encode(texts)).max() > 1e-3
    command(["export", str(run.folder), "--format", "hf", "--out", str(tmp_path / "merged")])
    for saved in (run.folder / "model", tmp_path / "merged"):
        np.testing.assert_allclose(
            st.SentenceTransformer(str(saved)).encode(texts), ours, atol=1e-5
        )
    np.testing.assert_allclose(jaxtrain.load(tmp_path / "merged").predict(texts), ours, atol=1e-5)

    (run.folder / "model" / "1_Pooling" / "config.json").write_text("{}")
    assert changed_files(run.folder / "model") == ["1_Pooling/config.json"]


def edited(folder, copy, **files):
    """The `new` model, with some settings changed or, for a list, a file replaced."""
    names = {"modules": "modules.json", "pooling": "1_Pooling/config.json"}
    names |= {"model": "config_sentence_transformers.json", "bert": "sentence_bert_config.json"}
    names["tokenizer"] = "tokenizer_config.json"
    shutil.copytree(folder / "new", copy)
    for name, change in files.items():
        old = json.loads((copy / names[name]).read_text())
        new = change(old) if callable(change) else old | change
        (copy / names[name]).write_text(json.dumps(new))
    return copy


def old_layout(folder, copy):
    return edited(
        folder,
        copy,
        modules=lambda listed: [
            each | {"type": f"sentence_transformers.models.{each['type'].split('.')[-1]}"}
            for each in listed[:2]
        ],
        pooling=lambda _: {"word_embedding_dimension": 16, "pooling_mode_cls_token": True},
        bert=lambda _: {"max_seq_length": 12, "do_lower_case": True},
        tokenizer={"truncation_side": "left"},
        model={"prompts": {"a": "Q: ", "b": "other"}, "default_prompt_name": "a"},
    )


@pytest.mark.slow
@pytest.mark.parametrize("base", ["old layout", "gpt2", "modernbert", "mpnet", "deberta-v2"])
def test_it_embeds_as_the_checkpoint_does_and_saves_the_same(folder, tmp_path, base, caplog):
    if base == "gpt2":  # It has no padding token, and its last token stands for the text.
        start, reference = tiny.tiny_folder(tmp_path / "base", base), []
    else:
        make = old_layout if base == "old layout" else lambda _, at: tiny.tiny_folder(at, base)
        start = make(folder, tmp_path / "base")
        reference = [start]
    changes = {"model.pretrained": str(start), "training.steps": 1}
    run = runs.train(
        tmp_path / "run", settings(folder, "pairs", changes | {"optimizer.learning_rate": 1e-30})
    )
    assert ("prompt named 'b'" in caplog.text) == (base == "old layout")

    texts = ["Ab c ", "d", "e, " * 30 + "f"]
    pairs = write_csv(tmp_path / "pairs.csv", id=[1, 2, 3], anchor=texts, positive=texts[::-1])
    alone = write_csv(tmp_path / "alone.csv", words=texts)
    with runs.on_devices(1):
        for data, out in [(pairs, "out.csv"), (alone, "out.jsonl")]:
            assert not command(["predict", str(run.folder), data, "--out", str(tmp_path / out)])
    lines = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert list(lines[0]) == ["features"]
    with (tmp_path / "out.csv").open() as file:
        similarity = [float(row["similarity"]) for row in csv.DictReader(file)]
    for path in (*reference, run.folder / "model"):
        model = st.SentenceTransformer(str(path))
        vectors = model.encode(texts, convert_to_tensor=True)
        np.testing.assert_allclose([line["features"] for line in lines], vectors, atol=1e-4)
        cosines = model.similarity_pairwise(vectors, vectors.flip(0))
        np.testing.assert_allclose(similarity, cosines, atol=1e-4)
    assert model[1].pooling_mode == {"gpt2": "lasttoken", "old layout": "cls"}.get(base, "mean")
    assert model.get_embedding_dimension() == 16


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
def test_only_vectors_of_the_models_own_width_pass_for_its_earlier_output(tmp_path, suffix):
    path, texts, vectors = tmp_path / f"out{suffix}", source(["a", "b"]), np.ones((2, 4))
    PredictionFile(path, texts).write(path, [Predictions(vectors, features=vectors)])
    asked = (PredictionFile(path, texts, vector_width=width) for width in (4, 3, 5, 0))
    assert [file.is_earlier_output(path) for file in asked] == [True, False, False, False]


def test_the_config_wins_over_the_checkpoint_and_a_plain_bert_takes_the_mean(folder):
    plain = job_of(folder, "pairs", {"model.pretrained": str(folder / "plain")})
    chosen = job_of(folder, "pairs", {"model.pooling": "last", "data.max_length": 9})
    found = (job.data.encoder.inputs.settings for job in (plain, chosen))
    assert [(s.pooling, s.normalize, s.max_length) for s in found] == [
        ("mean", False, tiny.POSITIONS),
        ("last", True, 9),
    ]


DENSE = {"path": "2_Dense", "type": "sentence_transformers.models.Dense"}
PROMPTED = {"prompts": {"a": "Q: "}, "default_prompt_name": "a"}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"modules": lambda listed: [*listed[:2], DENSE]}, "Transformer, Pooling, Dense"),
        ({"modules": lambda m: [m[0], m[1] | {"type": "mine.Pooling"}]}, "mine.Pooling"),
        ({"modules": lambda m: [m[0], m[1] | {"path": "../x"}]}, "not the model's own"),
        ({"modules": lambda m: [m[0], m[1] | {"path": "lost"}]}, "no lost/config.json"),
        ({"pooling": {"pooling_mode": ["mean", "max"]}}, "mean and max.*model.pooling"),
        ({"pooling": lambda _: {"pooling_mode_max_tokens": True}}, "max_tokens"),
        ({"pooling": {"include_prompt": False}, "model": PROMPTED}, "include_prompt"),
        ({"model": {"default_prompt_name": "none"}}, "missing or wrong"),
        ({"model": {"truncate_dim": 8}}, "truncate_dim"),
        ({"bert": {"modality_config": {"message": {}}}}, "modality_config"),
    ],
)
def test_what_is_not_implemented_in_a_checkpoint_is_refused(folder, tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        sentence_settings(Pretrained.open(edited(folder, tmp_path / "base", **files)))


PAIR = {"sentence1": "a b", "sentence2": "c d"}


@pytest.mark.parametrize(
    ("rows", "changes", "message"),
    [
        ([PAIR | {"label": n} for n in range(3)], {}, "'label' may say how alike"),
        ([PAIR | {"stars": n} for n in range(3)], {}, "'stars' may say how alike"),
        ([PAIR | {"label": "entailment"}] * 2, {}, "write it as numbers"),
        ([PAIR | {"score": 1}] * 2, {}, "the same 'score'"),
        ([{"query": "a", "pos": ["b", "c"]}] * 2, {}, "'pos' holds lists"),
        ([{"text": "a"}] * 2, {}, "a row needs a pair"),
        ([{"x": "a", "y": "b", "z": "c"}] * 2, {}, "text columns x, y, z"),
        ([PAIR] * 2, {"training.batch_size": 1}, "Raise training.batch_size"),
        ([PAIR] * 4, {"training.monitor": "spearman", "data.validation": 0.5}, "with a score"),
        ([PAIR] * 2, {"model": {"name": "lstm"}}, "Use model.pretrained"),
        ([PAIR] * 2, {"model.freeze": "backbone"}, "nothing to train"),
    ],
)
def test_what_could_be_misread_is_refused(folder, tmp_path, rows, changes, message):
    changes = changes | {"data.train": write_jsonl(tmp_path / "rows.jsonl", rows)}
    with pytest.raises(UserError, match=message):
        job_of(folder, "pairs", changes)


def test_a_label_whose_classes_have_names_is_not_taken_for_a_score(folder, tmp_path):
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_list([PAIR | {"label": n % 2} for n in range(4)])
    named = rows.cast_column("label", datasets.ClassLabel(names=["entailment", "not_entailment"]))
    named.to_parquet(path := str(tmp_path / "qnli.parquet"))
    with pytest.raises(UserError, match="the classes entailment, not_entailment from 0"):
        job_of(folder, "pairs", {"data.train": path})
    assert job_of(folder, "pairs", {"data.train": path, "data.target": "label"}).task


@pytest.mark.parametrize(
    ("columns", "used"),
    [
        ("negative positive query", "query positive negative"),
        ("anchor passage negative", "anchor passage negative"),
        ("anchor positive title", "anchor positive"),
        ("anchor positive hard_negative", "anchor positive hard_negative"),
        ("neg passage query", "query passage neg"),
        ("title positive", "positive"),
        ("text1 positive", "text1 positive"),
        ("anchor answer", "anchor answer"),
        ("text1 positive neg", "text1 positive neg"),
        ("anchor sentence2 neg", "anchor sentence2 neg"),
        ("anchor sentence1 sentence2", "anchor"),
        ("anchor context answer", "anchor"),
        ("negative", "negative"),
        ("asked positive negative", None),
        ("text negative", None),
        ("asked reply negative", None),
    ],
)
def test_another_files_texts_keep_their_roles(folder, tmp_path, columns, used):
    inputs = job_of(folder, "triplets").data.encoder.inputs
    other = source(write_jsonl(tmp_path / "a.jsonl", [dict.fromkeys(columns.split(), "a b")]))
    if used:
        assert inputs.find_columns(other) == used.split()
    else:
        with pytest.raises(UserError, match="no column 'anchor'"):
            inputs.find_columns(other)


def test_a_run_on_pairs_counts_another_files_negatives_and_says_so(folder, tmp_path, caplog):
    rows = [{"q": "a b", "a": "b c", "neg": "c d"}] * 2
    pairs = write_jsonl(tmp_path / "pairs.jsonl", [{"q": "a b", "a": "b c"}] * 2)
    other = write_jsonl(tmp_path / "other.jsonl", rows)
    with caplog.at_level("INFO"):
        data = job_of(folder, "pairs", {"data.train": pairs, "data.validation": other}).data
    assert (len(data.train.streams), len(data.validation.streams)) == (2, 3)
    assert "other.jsonl: using q, a, neg." in caplog.text
    named = job_of(folder, "pairs", {"data.train": pairs, "data.inputs": ["q", "a"]}).data
    assert named.encoder.inputs.find_columns(source(other)) == ["q", "a"]
    data.encoder.inputs.read_from(["q", "a"])
    assert data.encoder.inputs.find_columns(source(other)) == ["q", "a"]


def test_other_scores_have_their_own_scale_and_a_submission_gets_cosines(folder, tmp_path):
    run = runs.train(tmp_path / "run", settings(folder, "scored"))
    first, second = texts_of(examples("scored", 4, 2))
    pairs = write_csv(tmp_path / "a.csv", text1=first, text2=second, is_duplicate=[0, 1, 1, 0])
    model = st.SentenceTransformer(str(run.folder / "model"))
    cosines = model.similarity_pairwise(model.encode(first), model.encode(second)).numpy()
    assert run.evaluate(pairs)["loss"] == pytest.approx(
        np.square(cosines - [0, 1, 1, 0]).mean(), abs=1e-5
    )
    high = {"text1": first, "text2": second, "similarity_score": [3, 5, 4, 4]}
    assert run.evaluate(write_csv(tmp_path / "high.csv", **high))["loss"] == pytest.approx(
        np.square(cosines - [0.6, 1, 0.8, 0.8]).mean(), abs=1e-5
    )
    sample, out = write_csv(tmp_path / "s.csv", id=range(4), same=[1] * 4), tmp_path / "out.csv"
    run.predict_to_file(pairs, out, like=sample)
    np.testing.assert_allclose(np.loadtxt(out, delimiter=",", skiprows=1)[:, 1], cosines, atol=1e-5)
    with pytest.raises(UserError, match="has one column to fill"):
        run.predict_to_file(write_csv(tmp_path / "b.csv", text1=first), out, like=sample)


@pytest.mark.parametrize("key", ["batch_size", "per_device_batch_size"])
def test_a_sweep_does_not_rank_batch_sizes_by_their_loss(folder, tmp_path, capsys, key):
    changes = {"data.validation": 0.3, "training": {"steps": 1}}
    config = runs.settings(tmp_path / "sweep", settings(folder, "pairs", changes))
    (path := tmp_path / "a.yaml").write_text(config.model_dump_json(exclude_unset=True))
    assert command(["sweep", "--config", str(path), "--try", f"training.{key}=[2,8]"]) == 2
    assert "changes what the loss means" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("scores", "scale"), [([1, 5, 3], (1, 5)), ([0.2, -0.5, 0.9], (0, 1)), ([0, 1, 1], (0, 1))]
)
def test_scores_are_on_any_scale_and_rows_with_gaps_are_counted(folder, tmp_path, scores, scale):
    path = write_csv(tmp_path / "a.csv", a=[*"abcd", " "], b=[*"fghij"], score=[*scores, "", 99])
    data = job_of(folder, "pairs", {"data.train": path}).data
    assert data.encoder.inputs.score_range == scale
    assert data.report.splits["train"].dropped_rows == {
        "there is no score": 1,
        "a text is empty": 1,
    }
    np.testing.assert_allclose(data.train.column("targets"), scores)


def test_repeated_texts_are_no_rivals_and_ties_are_no_hits(folder):
    task = job_of(folder, "pairs").task
    # Anchor 1 has two positives, and positive 3 has two anchors.
    ids = {"first": [[1], [1], [2], [6]], "second": [[3], [4], [3], [5]]}
    dataset = Dataset.of({name: Ragged.of(rows) for name, rows in ids.items()})
    angles = np.array([0, 0.1, 0, 0.2, 0.1, 0.1, 0.3, 1.5])
    scores = task.evaluate(np.stack([np.cos(angles), np.sin(angles)], axis=1), dataset)
    assert (scores["recall_at_1"], scores["mrr"]) == pytest.approx((3 / 4, (3 + 1 / 3) / 4))
    assert task.evaluate(np.ones((8, 2)), dataset)["recall_at_1"] == 0


@pytest.mark.parametrize(
    ("columns", "settings", "task", "inputs"),
    [
        ("negative positive anchor source", {}, "embedding", ["anchor", "positive", "negative"]),
        ("query_id query passage", {}, "embedding", ["query", "passage"]),
        ("sentence1 sentence2", {}, "embedding", ["sentence1", "sentence2"]),
        ("sentence1 sentence2 score", {}, "regression", ["sentence1", "sentence2"]),
        ("a b score", {"task": "embedding"}, "embedding", ["a", "b"]),
    ],
)
def test_init_recognises_the_files(folder, tmp_path, columns, settings, task, inputs):
    cells = {name: [f"the {name} of row {n} here" for n in range(40)] for name in columns.split()}
    cells |= {"score": np.linspace(0, 5, 40)} if "score" in cells else {}
    text = suggest_config(write_csv(tmp_path / "a.csv", **cells), None, "run", settings)
    config = yaml.safe_load(text)
    assert (config["task"], config["data"]["inputs"]) == (task, inputs)
    if task == "embedding":
        job = new_job(runs.load_config(config, {"model.pretrained": str(folder / "new")}), 1)
        assert job.maximize


@pytest.mark.hub
def test_minilm_embeds_as_it_does_there(folder, tmp_path):
    name, texts = "sentence-transformers/all-MiniLM-L6-v2", ["A man plays a flute.", "Why? " * 300]
    changes = {"model.pretrained": name, "optimizer.learning_rate": 1e-30, "training.steps": 1}
    runs.train(tmp_path, settings(folder, "pairs", changes))
    with runs.on_devices(1):
        ours = jaxtrain.load(tmp_path).predict(texts)
    for model in (name, str(tmp_path / "model")):
        np.testing.assert_allclose(ours, st.SentenceTransformer(model).encode(texts), atol=1e-5)
