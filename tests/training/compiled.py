"""A job's planner, and the text of the programs that it lowers."""

from unittest import mock

import jax

from jaxtrain.compiler import Compiler
from jaxtrain.training.job import UserObjects, new_job
from jaxtrain.training.planner import Planner


def planned(config, devices=1, **given):
    job = new_job(config, devices, UserObjects(**given))
    chosen = jax.devices()[:devices]
    return Planner(job, Compiler.for_devices(chosen, config.hardware, "float32", job.attends))


def lowered(config, **given):
    """The train program and any that scores, of the likeliest plan. Nothing is compiled."""
    texts = []
    with mock.patch("jaxtrain.compiler._compile", lambda each, _: texts.append(each.as_text())):
        compiler = planned(config, **given).likeliest().step.compiler
        compiler._threads.shutdown()
    return sorted(texts)
