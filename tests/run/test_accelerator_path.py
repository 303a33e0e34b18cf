"""An accelerator's shapes, loops and kernels, rehearsed on the CPU, give the plain results."""

import json
import logging
import os
from contextlib import nullcontext
from unittest import mock

import jax
import numpy as np
import pytest
from flax import nnx

import jaxtrain
from jaxtrain.compiler import _SMALL_TILES, Compiler, _compile
from jaxtrain.data.order import ExampleOrder
from jaxtrain.data.packing import PassCosts
from jaxtrain.hardware import transfers
from jaxtrain.hf.pretrained import Pretrained
from jaxtrain.loading.hugging_face import _fresh_weight
from jaxtrain.models.lora import add_lora
from jaxtrain.training import steppers
from jaxtrain.training.dry_run import plan_here
from jaxtrain.training.job import new_job
from jaxtrain.training.planner import Planner
from jaxtrain.training.summary import plan_lines
from tests.hf import tiny
from tests.run import runs
from tests.run.runs import assert_same_run, assert_same_weights, records, reviews, train

SGD = {"optimizer.name": "sgd", "optimizer.learning_rate": 0.1, "training.steps": 6}
SGD |= {"hardware.precision": "float32", "training.batch_size": 8, "logging.every": 1}
GPT = {"name": "gpt", "vocabulary": 280, "embedding": 16, "layers": 3, "heads": 2}
TEXTS, LABELS = reviews(48)


def rehearsing(target="v5e-1"):
    return mock.patch.dict(os.environ, JAXTRAIN_REHEARSE=target)


def scanning(wanted):
    return mock.patch("jaxtrain.training.planner.scan_saves_time", lambda *_: wanted)


@pytest.fixture
def compiled(monkeypatch):
    """The names of the programs that have been compiled."""
    names, compile = [], Compiler.compile

    def counting(*arguments, **options):
        program = compile(*arguments, **options)
        names.append(program.name)
        return program

    monkeypatch.setattr(Compiler, "compile", counting)
    return names


def starting(names, word):
    return [name for name in names if name.startswith(word)]


def assert_same_training(first, second, tolerance=2e-5):
    np.testing.assert_allclose(records(first), records(second), atol=tolerance)
    assert_same_weights(first, second, tolerance)


@pytest.mark.product
@pytest.mark.parametrize(
    ("family", "changes", "target", "scan"),
    [
        ("llama", {"task": "causal_lm", "model.lora": {}}, "v5e-1", True),
        ("qwen2", {"task": "causal_lm", "model.lora": {}}, "v5e-1", False),
        ("qwen3", {"task": "causal_lm", "hardware.microbatch_size": 1}, "t4", False),
        ("bert", {"model.dropout": 0.0}, "v5e-1", True),
    ],
)
def test_losses_and_weights_equal_those_of_the_cpus_path(tmp_path, family, changes, target, scan):
    base = tiny.tiny_folder(tmp_path / "base", family, num_hidden_layers=3)
    changes = SGD | {"model": {"pretrained": str(base)}} | changes
    data = {"text": TEXTS} if "task" in changes else (TEXTS, LABELS)
    plain = train(tmp_path / "plain", changes, train=data, validation=0.25)
    with rehearsing(target), scanning(scan):
        ours = train(tmp_path / "ours", changes, train=data, validation=0.25)
    assert (plain.summary["plan"]["scan"], ours.summary["plan"]["scan"]) == (False, scan)
    assert_same_training(plain.folder, ours.folder)
    assert ours.summary["validation"]["loss"] == pytest.approx(plain.summary["validation"]["loss"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "devices"),
    [
        ({"optimizer.name": "muon", "model.dropout": 0.2}, 1),
        ({"optimizer.name": "adafactor", "model.embedding": 128}, 1),
        ({"model.layers": 5, "model.freeze": ["layers/[01]"], "model.dropout": 0.2}, 1),
        ({"hardware.sharding": "fsdp", "hardware.tensor_parallel": 2}, 8),
    ],
    ids=["muon", "adafactor", "freezing", "sharding"],
)
def test_a_stacked_weight_is_treated_as_its_layers_are(tmp_path, changes, devices):
    """With dropout too: a loop draws the masks that its blocks would."""
    common = {"model": GPT | {"heads": 4}, "optimizer.weight_decay": 0.1, "training.steps": 3}
    changes = SGD | common | {"optimizer.learning_rate": 0.01} | changes
    plans = []
    for scan in (False, True):
        with scanning(scan):
            run = train(tmp_path / str(scan), changes, devices=devices, train=(TEXTS, LABELS))
        plans.append(run.summary["plan"]["scan"])
    assert plans == [False, True]
    np.testing.assert_allclose(records(tmp_path / "False"), records(tmp_path / "True"), atol=2e-5)
    unrolled, looped = runs.weights(tmp_path / "False"), runs.weights(tmp_path / "True")
    assert unrolled.keys() == looped.keys()
    # A key's bias changes nothing, so its gradient is rounding, which these optimisers scale up.
    for path in (path for path in unrolled if not path.endswith("key/bias")):
        np.testing.assert_allclose(looped[path], unrolled[path], atol=5e-5, err_msg=path)


@pytest.mark.slow
def test_checkpoints_keep_a_path_for_each_layer_and_continue_either_way(tmp_path):
    changes = SGD | {"model": GPT, "task": "causal_lm", "optimizer.momentum": 0.9}
    data = {"text": TEXTS}

    def stored_names(run):
        return json.loads((run / "checkpoints/6/_METADATA").read_text())["tree_metadata"].keys()

    train(tmp_path / "plain", changes, train=data)
    with rehearsing(), scanning(True):
        train(tmp_path / "looped", changes, train=data)
        runs.train_until(3, tmp_path / "stopped", changes, train=data)
        train(tmp_path / "stopped", changes, train=data)
        runs.train_until(2, tmp_path / "moved", changes, train=data)
    runs.train_until(4, tmp_path / "moved", changes, train=data)
    with rehearsing(), scanning(False):
        train(tmp_path / "moved", changes, train=data)
    assert stored_names(tmp_path / "looped") == stored_names(tmp_path / "plain")
    assert_same_run(tmp_path / "looped", tmp_path / "stopped")
    assert_same_training(tmp_path / "plain", tmp_path / "moved")


@pytest.mark.slow
def test_a_deep_model_loops_in_training_and_in_prediction(tmp_path):
    changes = SGD | {"model": GPT | {"layers": 12}, "training.steps": 1}
    run = train(tmp_path, changes, train=(TEXTS, LABELS))
    assert run.summary["plan"]["scan"]
    looped = run.predict(TEXTS, probabilities=True)
    assert len(run.model.backbone.blocks.layers) == 12
    with mock.patch("jaxtrain.inference.predictor.DEEP", 13):
        unrolled = jaxtrain.load(tmp_path).predict(TEXTS, probabilities=True)
    np.testing.assert_allclose(looped, unrolled, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("per_token", [1e-3, 0], ids=["dear rows", "free rows"])
def test_a_rare_long_step_brings_no_other_program(tmp_path, compiled, monkeypatch, per_token):
    costs = PassCosts(1e-3, per_token, per_pair=0, per_position=0, looping=1e-3, compiling=50)
    for module in ("costs", "planner"):
        monkeypatch.setattr(f"jaxtrain.training.{module}.pass_costs", lambda *_: costs)
    texts, labels = reviews(400)
    long_step = ExampleOrder(400, 8, 0).at(2)
    for row in long_step:
        texts[row] = "a b " * 60 + texts[row]
    changes = SGD | {"model": {"name": "lstm", "embedding": 4, "hidden": [4]}}
    data = {"train": (texts, labels), "validation": (texts[:50], labels[:50]), "test": reviews(9)}
    stacked = mock.Mock(wraps=steppers._stacked)
    with rehearsing(), mock.patch("jaxtrain.training.steppers._stacked", stacked):
        train(tmp_path / "ours", changes, **data)
    assert len(starting(compiled, "train")) == len(starting(compiled, "score")) == 1
    passes = [len(call.args[0]) for call in stacked.call_args_list]
    assert passes[2] > 1 == min(passes) if per_token else passes == []
    train(tmp_path / "plain", changes, **data)
    assert_same_training(tmp_path / "plain", tmp_path / "ours")


def test_an_image_models_microbatches_loop_on_the_device(tmp_path, compiled):
    changes = SGD | {"data.limit": 27, "data.augment": ["flip", "crop"], "training.batch_size": 12}
    with rehearsing("t4"):
        train(tmp_path / "ours", changes | {"hardware.microbatch_size": 4}, devices=2)
    assert starting(compiled, "train") == ["train in passes, 3x4x8x8x1"]
    train(tmp_path / "plain", changes)
    assert_same_training(tmp_path / "plain", tmp_path / "ours")


@pytest.mark.slow
@pytest.mark.parametrize("target", ["", "v5e-1"])
def test_plan_lists_the_programs_that_the_run_compiles(tmp_path, compiled, target):
    (tmp_path / "texts.csv").write_text(
        "text,label\n" + "\n".join(map(",".join, zip(TEXTS, LABELS, strict=True)))
    )
    data = {"data.train": tmp_path / "texts.csv", "data.validation": 0.25}
    changes = SGD | data | {"model": GPT | {"layers": 1}}
    with rehearsing(target):
        train(tmp_path / "run", changes)
        by_the_run = list(compiled)
        with runs.on_devices(1):
            plan = plan_here(runs.settings(tmp_path / "run", changes))
    assert sorted(program["name"] for program in plan["programs"]) == sorted(by_the_run)
    assert plan["compile_seconds"] == sum(each["compile_seconds"] for each in plan["programs"]) > 0


@pytest.mark.product
@pytest.mark.parametrize("kind", ["texts", "table"])
def test_twenty_small_predictions_compile_at_most_two_programs(tmp_path, compiled, kind):
    random = np.random.default_rng(0)
    if kind == "texts":
        changes = {"model": GPT | {"layers": 1}, "data.max_length": 256}
        data = TEXTS, LABELS
        inputs = [reviews(n, n, longest=(9, 200)[n % 7 == 0])[0] for n in range(1, 21)]
    else:
        changes, data = {}, runs.blobs(9)
        inputs = [random.normal(size=(n, 4)) for n in random.integers(1, 300, 20)]
    run = train(tmp_path, changes | {"training.steps": 1}, train=data)
    compiled.clear()
    apart = np.concatenate([run.predict(each, probabilities=True) for each in inputs])
    assert len(compiled) == (2 if kind == "texts" else 1)
    rows = [row for each in inputs for row in each]
    together = run.predict(rows if kind == "texts" else np.array(rows), probabilities=True)
    np.testing.assert_allclose(apart, together, atol=1e-5)


@pytest.mark.slow
def test_another_rate_length_and_seed_need_no_other_program(tmp_path, caplog):
    changes = {"model.hidden": [5], "optimizer.schedule": "cosine", "optimizer.warmup": 0.1}
    others = {"optimizer.learning_rate": 0.01, "training.steps": 40, "seed": 7}
    with caplog.at_level(logging.DEBUG, "jax._src.compiler"):
        train(tmp_path / "first", changes | {"training.steps": 10})
        assert "CACHE MISS" in caplog.text
        caplog.clear()
        jax.clear_caches()
        train(tmp_path / "second", changes | others)
    assert "cache hit" in caplog.text
    assert "CACHE MISS" not in caplog.text


@pytest.mark.slow
def test_a_new_head_and_adapters_are_made_without_a_program(tmp_path, compiled):
    base = tiny.tiny_folder(tmp_path / "base", "distilbert")
    changes = {"model": {"pretrained": str(base), "lora": {}}, "training.steps": 1}
    train(tmp_path / "run", changes, train=(TEXTS, LABELS))
    assert starting(compiled, "train") and "initialise" not in compiled


@pytest.mark.parametrize("task", ["classification", "masked_lm"])
def test_weights_made_on_the_host_are_spread_as_the_modules_own(tmp_path, task):
    base = tiny.configured(tmp_path, "bert", hidden_size=128, num_hidden_layers=1)
    base = Pretrained(base.files, base.family, base.config | {"tie_word_embeddings": False})

    def build():
        model = base.build(task, 50, None, nnx.Rngs(0))
        add_lora(model, 32, 16, 0, ["query"], nnx.Rngs(1))
        return nnx.state(model, nnx.Param)

    own = {p: np.asarray(v[...]) for p, v in tiny.flat(tiny.quick_jit(build)()).items()}
    fresh = [path for path in own if path.startswith("head/") or "lora_" in path]
    assert len(fresh) >= 6
    for path in fresh:
        made = _fresh_weight(path, own[path].shape, 0)
        figures = [[np.std(x), np.max(x), np.min(x)] for x in (made, own[path])]
        np.testing.assert_allclose(*figures, rtol=0.05, err_msg=path)
        assert made.std() == 0 or not np.allclose(made, _fresh_weight(path, made.shape, 1))


def planned(tmp_path, family, settings, changes):
    """A job and its step, for which nothing is compiled."""
    tmp_path.mkdir(exist_ok=True)
    tiny.configured(tmp_path / "base", family, **settings)
    tiny.write_preprocessor(tmp_path / "base", family)
    (tmp_path / "texts.csv").write_text("text,label\n" + f"{'a ' * 90},0\n{'b ' * 20},1\n" * 200)
    model = {"model": {"pretrained": str(tmp_path / "base")}, "data.train": tmp_path / "texts.csv"}
    with rehearsing(), runs.on_devices(1):
        config = runs.settings(tmp_path / "run", model | changes)
        job = new_job(config, 1)
        compiler = Compiler.for_devices(jax.devices(), config.hardware, "bfloat16", True)
        with mock.patch("jaxtrain.compiler._compile"):
            step = Planner(job, compiler).likeliest().step
            compiler.close()
        return job, step


def planned_lines(*arguments):
    return "\n".join(plan_lines(*planned(*arguments)))


@pytest.mark.product
@pytest.mark.parametrize(
    ("changes", "advised"),
    [({}, True), ({"model.attention_dropout": 0}, False), ({"hardware.attention": "xla"}, False)],
)
def test_advice_names_attention_dropout_when_it_alone_is_in_the_way(tmp_path, changes, advised):
    lines = planned_lines(tmp_path, "distilbert", {"max_position_embeddings": 128}, changes)
    assert ("model.attention_dropout: 0" in lines) == advised
    assert "training.batch_size" not in lines


@pytest.mark.product
@pytest.mark.parametrize(("steps", "loops"), [(100, True), (10_000_000, False)])
def test_a_short_run_has_a_loop_and_small_tiles_and_a_long_one_neither(tmp_path, steps, loops):
    changes = {"training.steps": steps, "hardware.attention": "xla", "model.dropout": 0.0}
    job, step = planned(tmp_path, "distilbert", {"n_layers": 12, "dim": 256}, changes)
    assert (step.plan.scan, step.plan.small_tiles) == (loops, loops)
    assert ("run as a loop" in "\n".join(plan_lines(job, step))) == loops


@pytest.mark.parametrize(
    ("message", "attempts"), [(None, 1), ("Ran out of memory in memory space vmem", 2), ("hbm", 1)]
)
def test_a_program_that_small_tiles_cannot_hold_is_compiled_without(message, attempts):
    failures = [jax.errors.JaxRuntimeError(message)] if message else []
    lowered = mock.Mock(**{"compile.side_effect": [*failures, "program"]})
    with pytest.raises(jax.errors.JaxRuntimeError) if message == "hbm" else nullcontext():
        assert _compile(lowered, _SMALL_TILES) == "program"
    assert [len(call.args) for call in lowered.compile.call_args_list] == [1, 0][:attempts]


@pytest.mark.slow
def test_advice_names_a_larger_batch_when_the_optimiser_is_most_of_a_step(tmp_path):
    settings = {"vocab_size": 4_000_000, "n_layers": 1}
    for steps, advised in ((100_000, True), (10, False)):  # Ten steps would not repay the trouble.
        changes = {"training.batch_size": 4, "training.steps": steps}
        lines = planned_lines(tmp_path / str(steps), "distilbert", settings, changes)
        assert ("training.batch_size: 16" in lines) == advised


@pytest.mark.parametrize("family", [*tiny.ENCODERS, *tiny.DECODERS, "vit"])
def test_attention_dropout_changes_that_rate_alone(tmp_path, family):
    base = tiny.configured(tmp_path, family)
    model = nnx.eval_shape(lambda: base.build("classification", 3, 0.3, nnx.Rngs(0), 0.05))
    rates = {path: m.rate for path, m in nnx.iter_graph(model) if hasattr(m, "rate")}
    changed = {path for path, rate in rates.items() if rate == 0.05}
    assert changed == {path for path in rates if path[-1] == "probability_dropout"} != set()


def test_attention_dropout_is_refused_where_there_is_no_attention(tmp_path):
    with pytest.raises(jaxtrain.UserError, match="has no attention"):
        tiny.configured(tmp_path, "resnet").build("classification", 3, None, nnx.Rngs(0), 0.0)
    with pytest.raises(jaxtrain.UserError, match="attention_dropout is not an option of mlp"):
        runs.settings(tmp_path, {"model.attention_dropout": 0})


@pytest.mark.core
@pytest.mark.parametrize(("devices", "sharding"), [(1, "data"), (4, "fsdp")])
@pytest.mark.slow
def test_a_model_that_streams_is_loaded_saved_and_continued_to_the_same_bits(
    tmp_path, monkeypatch, devices, sharding
):
    earlier = train(tmp_path / "earlier", SGD | {"model": GPT}, train=(TEXTS, LABELS)).folder
    changes = SGD | {"model": {"pretrained": str(earlier)}, "optimizer.name": "adam"}
    changes |= {"hardware.remat": True, "hardware.sharding": sharding, "checkpoint.every": 2}
    options = {"train": (TEXTS, LABELS), "devices": devices}
    at_once = train(tmp_path / "at once", changes, **options)
    assert at_once.summary["plan"]["scan"]

    monkeypatch.setattr(transfers, "COPY_BYTES", 0)
    monkeypatch.setattr(transfers, "PIECE_BYTES", 10_000)  # Under an MLP's stack, over a layer.
    runs.train_until(3, tmp_path / "streamed", changes, **options)
    assert_same_run(at_once.folder, train(tmp_path / "streamed", changes, **options).folder)


def test_a_model_that_streams_is_still_written_during_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(transfers, "COPY_BYTES", 0)
    seen = []

    def look(record):
        if record["step"] == 3:
            seen.append(runs.weights(tmp_path / "run"))

    changes = {"checkpoint.every": 2, "logging.every": 1, "optimizer.schedule": "constant"}
    train(tmp_path / "run", changes | {"training.steps": 4}, callbacks=[look])
    train(tmp_path / "short", changes | {"training.steps": 2})
    np.testing.assert_equal(seen, [runs.weights(tmp_path / "short")])
