"""The trainer's own promises, and the direction in which it follows a metric."""

from contextlib import closing
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jaxtrain
from jaxtrain.compiler import Compiler
from jaxtrain.config.load import load_config
from jaxtrain.run_dir.writer import RunWriter
from jaxtrain.training.job import UserObjects, new_job
from jaxtrain.training.trainer import Trainer
from tests.hf import tiny
from tests.run import runs


@pytest.mark.slow
def test_a_second_fit_compiles_nothing_and_keeps_the_frozen_weights(tmp_path):
    model = {"pretrained": str(tiny.tiny_folder(tmp_path / "base", "bert")), "lora": {}}
    changes = {"model": model, "training.steps": 4, "data.validation": 0.25, "logging.every": 1}
    config = runs.settings(tmp_path / "first", changes)
    job = new_job(config, 1, UserObjects(splits={"train": runs.reviews(40)}))
    compiler = Compiler.for_devices(jax.devices()[:1], config.hardware, "float32", True)
    with closing(Trainer(job, compiler)) as trainer:
        with RunWriter.open(config) as run_dir:
            trainer.fit(run_dir)
        with (
            mock.patch.object(Compiler, "compile", side_effect=AssertionError),
            mock.patch.object(job.model, "load", wraps=job.model.load) as load,
            RunWriter.open(load_config(config, {"output": tmp_path / "second"})) as run_dir,
        ):
            trainer.fit(run_dir)
    [(loaded, _)] = (call.args for call in load.call_args_list)
    assert loaded.keys() == job.model.trainable.keys()
    assert len(runs.records(tmp_path / "first")) == 4
    runs.assert_same_run(tmp_path / "first", tmp_path / "second")


class Drift(nnx.Module):
    def __init__(self, spec, rngs):
        self.value = nnx.Param(jnp.zeros(()))


@pytest.mark.parametrize(
    ("name", "maximize", "best_step"),
    [("wer", None, 3), ("power", None, 1), ("power", False, 3), ("mean_error", True, 1)],
)
def test_your_own_metric_is_followed_in_its_direction(tmp_path, name, maximize, best_step):
    def falling(model, batch):
        values = model.value[...] + jnp.zeros(len(batch["mask"]))
        return values, {name: values}

    changes = {"training.steps": 3, "training.evaluate_every": 1, "training.monitor": name}
    changes |= {"training.maximize": maximize}
    run = runs.train(
        tmp_path, changes, model=Drift, loss=falling, train=runs.blobs(8), validation=0.25
    )
    assert (run.summary["best_step"], run.summary["maximize"]) == (best_step, best_step == 1)


def test_a_direction_that_contradicts_a_built_in_metric_is_refused(tmp_path):
    with pytest.raises(jaxtrain.UserError, match="a higher accuracy is better"):
        runs.train(tmp_path, {"training.monitor": "accuracy", "training.maximize": False})


def test_a_setting_of_another_task_is_refused_before_a_restart_moves_anything(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "run.json").write_text("{}")
    changes = {"task": "regression", "training.label_smoothing": 0.1}
    with pytest.raises(jaxtrain.UserError, match="label_smoothing is for classification"):
        runs.train(tmp_path / "run", changes, restart=True)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
