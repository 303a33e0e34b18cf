"""The export's check, on every version of JAX and Flax. `tests/cases` has the faults it catches."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxtrain
from jaxtrain.errors import JaxtrainError
from jaxtrain.hf import merge
from jaxtrain.hf.adapter import save_adapter
from jaxtrain.hf.pretrained import Pretrained
from jaxtrain.hf.tensors import Tensor, write_tensors
from jaxtrain.models.lora import add_lora
from tests.hf import tiny
from tests.inference.models import ROWS, describe_as_saved, tokenizer


@pytest.mark.core
@pytest.mark.slow
def test_a_right_export_passes_and_a_wrong_one_does_not(tmp_path, monkeypatch):
    base = tiny.configured(tmp_path / "weights", "llama", vocab_size=ROWS)
    tokenizer("llama3").save_pretrained(base.name)

    def build(rngs):
        model = base.build("causal_lm", None, None, rngs)
        add_lora(model, 8, 16, 0, ["query"], rngs)
        return model

    weights = {path: Tensor.of(w) for path, w in tiny.weights_of(tiny.filled(build)).items()}
    stored = {
        row.theirs: row.save([weights.pop(path) for path in row.ours]).astype(
            np.dtype(jnp.bfloat16)
        )
        for row in base.family.rows(base.settings, "causal_lm")
    }
    write_tensors(base.files.folder / "model.safetensors", stored)
    save_adapter(Pretrained.open(base.name), tmp_path / "model", weights, "causal_lm", alpha=16)
    describe_as_saved(tmp_path / "model", {"pretrained": base.name, "lora": {}, "quantize": "int4"})

    run = jaxtrain.load(tmp_path / "model")
    run.export(tmp_path / "right", "hf")
    monkeypatch.setattr(merge, "rounded", lambda kernel, **how: kernel.astype(np.float32))
    with pytest.raises(JaxtrainError, match=r"not the trained model.*kernel differs"):
        run.export(tmp_path / "wrong", "hf")
    assert (tmp_path / "right").is_dir() and not (tmp_path / "wrong").exists()
