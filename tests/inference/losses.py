"""A language model's loss on one file, wherever the model has gone."""

import shutil

import numpy as np
from safetensors.numpy import load_file, save_file

import jaxtrain
from jaxtrain.checkpoints.ownership import SEAL
from jaxtrain.config.load import load_config
from jaxtrain.data.dataset import IGNORE
from jaxtrain.inference.predictor import Predictor
from jaxtrain.loading.find import find_source
from jaxtrain.loading.model import Model
from tests.inference.llama_cpp import serving


def untrained(run, folder, share=0.0):
    """A copy of a LoRA run's model, with only this share of its update."""
    file = shutil.copytree(run.folder / "model", folder) / "adapter_model.safetensors"
    tensors = load_file(file)
    save_file({name: t * (share if "lora_B" in name else 1) for name, t in tensors.items()}, file)
    (folder / SEAL).unlink()
    return jaxtrain.load(folder)


class Losses:
    """Of the tokens that `run` scores in `data`."""

    def __init__(self, run, data):
        self._predictor = predictor = run._predictor
        self._dataset = predictor.encode(predictor.open(data, "data"), targets=True)[0]
        columns = [self._dataset.ragged(name) for name in ("inputs", "targets")]
        self._rows = [[each.row(n).tolist() for each in columns] for n in range(len(self._dataset))]

    def in_torch(self, model):
        import torch

        with torch.no_grad():
            rows = [torch.tensor(row)[:, None] for row in self._rows]
            losses = [model(ids, labels=targets).loss.item() for ids, targets in rows]
        return float(np.average(losses, weights=[int((row[1] != IGNORE).sum()) for row in rows]))

    def in_transformers(self, folder):
        from transformers import AutoModelForCausalLM

        return self.in_torch(AutoModelForCausalLM.from_pretrained(folder, dtype="float32"))

    def in_peft(self, folder):
        from peft import AutoPeftModelForCausalLM

        return self.in_torch(AutoPeftModelForCausalLM.from_pretrained(folder, dtype="float32"))

    def in_llama_cpp(self, file):
        with serving(file) as server:
            found = [
                server.log_probability(ids[:place], token)
                for ids, targets in self._rows
                for place, token in enumerate(targets)
                if token != IGNORE
            ]
        return -float(np.mean(found))

    def at_the_start_of(self, **model):
        """Of a run with this `model` section."""
        own = self._predictor
        config = {"output": "unused", "task": "causal_lm", "data": {"train": "unused"}}
        source = find_source(load_config(config | {"model": model}), None)
        later = Predictor(own.task, Model(source, own.encoder, 0), own.compiler, own.needs)
        return later.evaluate(self._dataset)["loss"]
