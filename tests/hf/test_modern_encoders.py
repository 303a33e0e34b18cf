"""What is particular to ModernBERT, DeBERTa and MPNet. test_families.py has each of their heads."""

import io
import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxtrain
from jaxtrain.errors import UserError
from jaxtrain.hardware.attention import using_kernel
from jaxtrain.hardware.sharding import make_mesh
from jaxtrain.hardware.stacks import layer_paths, like_layers, stacked
from jaxtrain.hf.families import FAMILIES
from jaxtrain.hf.pretrained import Pretrained
from jaxtrain.hf.saving import write_preprocessor
from jaxtrain.hf.tensors import Tensor
from jaxtrain.kernels.context import active_platform
from jaxtrain.loading.find import find_source
from jaxtrain.models.pure_model import Mode, PureModel
from tests.hf import tiny
from tests.run.runs import reviews, settings, train

BLOCKS, HEAD = "backbone/blocks/layers", "classification"
TEXTS = [np.random.default_rng(n).integers(5, tiny.VOCABULARY, n) for n in (13, 9, 3, 18)]
PACKED = tiny.packed([TEXTS[:2], TEXTS[2:]], 24)._replace(reads=np.int32([[0, 13], [0, 3]]))


def twin(folder, theirs):
    theirs.save_pretrained(folder)
    base = Pretrained.open(folder)
    model = PureModel(lambda rngs: base.build(HEAD, 3, None, rngs))
    readers = base.weights(HEAD, {path: like.shape for path, like in model.params.items()})
    return base, model, {path: read() for path, read in readers.items()}


def each_alone(theirs):
    torch = pytest.importorskip("torch")
    return torch.cat([theirs(input_ids=torch.tensor(text[None])).logits for text in TEXTS])


@pytest.mark.product
@pytest.mark.parametrize(
    ("family", "changes", "looped"),
    [
        ("modernbert", {}, range(1, 3)),
        ("deberta-v2", {"conv_kernel_size": 3}, range(1, 3)),
        ("mpnet", {}, range(3)),
    ],
)
def test_packed_texts_in_a_loop_by_the_tpus_path(tmp_path, family, changes, looped):
    theirs = tiny.tiny_model(family, HEAD, num_hidden_layers=3, **changes)
    base, model, weights = twin(tmp_path, theirs)
    expected = each_alone(theirs)
    expected.square().mean().backward()
    stacks = like_layers(BLOCKS, range(3), lambda prefix: model.layer_specs[prefix[:-1]])
    assert [stack.layers for stack in stacks] == [looped]
    held = {
        path: np.stack([weights[layer] for layer in layer_paths(path)]).reshape(like.shape)
        for path, like in stacked(model.params, stacks).items()
    }

    def loss(held):
        logits = model.module(held, Mode(remat=True))(PACKED).reshape(4, 3)
        return (logits**2).mean(), logits

    with using_kernel("xla", make_mesh(jax.devices()[:1])), active_platform("tpu"):
        gradients, logits = tiny.quick_jit(jax.grad(loss, has_aux=True))(held)
    np.testing.assert_allclose(logits, expected.detach(), atol=1e-4, rtol=0)
    by_layer = {
        layer: Tensor.of(np.asarray(gradient).reshape(-1, *weights[layer].shape)[index])
        for path, gradient in gradients.items()
        for index, layer in enumerate(layer_paths(path))
    }
    found = base.state_dict.save(HEAD, by_layer)
    for name, parameter in theirs.named_parameters():
        np.testing.assert_allclose(found[name].read(), parameter.grad, atol=1e-4, err_msg=name)


def test_debertas_buckets_at_their_published_size():
    torch = pytest.importorskip("torch")
    from transformers.models.deberta_v2.modeling_deberta_v2 import make_log_bucket_position

    family, distances = FAMILIES["deberta-v2"], np.arange(-2048, 2049)
    spec = family.check(family.settings({"relative_attention": True, "position_buckets": 256}))[0]
    expected = make_log_bucket_position(torch.tensor(distances), 256, 512).long() + 256
    np.testing.assert_array_equal(spec.rows_for(distances), expected.clamp(0, 511))


@pytest.mark.core
def test_debertas_blocks_neither_gather_nor_multiply_in_float32(tmp_path):
    base = tiny.configured(tmp_path, "deberta-v2")
    model = PureModel(lambda rngs: base.build(HEAD, 3, None, rngs))
    frozen = {path: like for path, like in model.params.items() if "/stem/" in path}
    trained = {path: like for path, like in model.params.items() if path not in frozen}

    def loss(trained, frozen):
        module = model.module(trained | frozen, Mode(True, "float16"))
        return module(PACKED._replace(reads=None)).sum()

    lines = jax.jit(jax.grad(loss)).lower(trained, frozen).as_text().splitlines()
    assert sum('"stablehlo.gather"' in line for line in lines) == 1  # The tokens' vectors.
    assert not any("scatter" in line for line in lines)
    operands = [line.rpartition("->")[0] for line in lines if "dot_general" in line]
    assert operands
    assert not any("xf32>" in each.rpartition(" : ")[2] for each in operands)


@pytest.mark.parametrize(
    ("family", "grown", "tolerance"),
    [
        ("modernbert", ("mlp.Wi.weight",), 0.02),
        # With scores in the millions, rounding a query can change which key wins.
        ("deberta-v2", ("query_proj.weight", "key_proj.weight"), 0.1),
    ],
)
def test_values_beyond_float16_do_no_harm(tmp_path, family, grown, tolerance):
    theirs = tiny.tiny_model(family, HEAD, num_hidden_layers=1)
    for name, parameter in theirs.named_parameters():
        parameter.data *= 1000 if name.endswith(grown) else 1
    _, model, weights = twin(tmp_path, theirs)
    logits = tiny.quick_jit(lambda w: model.module(w, Mode(precision="float16"))(PACKED))(weights)
    np.testing.assert_allclose(logits.reshape(4, 3), each_alone(theirs).detach(), atol=tolerance)
    assert not each_alone(theirs.half()).isfinite().all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stored", "model"),
    [
        ("cls", {"pooling": "mean", "freeze": "backbone"}),
        ("mean", {"pooling": "first", "lora": {}}),
    ],
)
def test_transformers_pools_as_the_run_did(tmp_path, stored, model):
    from transformers import pipeline

    base = tiny.tiny_folder(tmp_path / "base", "modernbert", classifier_pooling=stored)
    changes = {"model": {"pretrained": str(base), **model}, "optimizer.learning_rate": 0.03}
    run = train(tmp_path / "run", changes | {"training.steps": 2}, train=reviews(8))
    run.export(tmp_path / "whole", "hf")
    theirs, texts = pipeline("text-classification", str(tmp_path / "whole")), reviews(4, 1)[0]
    assert theirs.model.config.classifier_pooling != stored
    chances = jaxtrain.load(run.folder).predict(texts, probabilities=True)
    expected = [answer["score"] for answer in theirs(texts)]
    np.testing.assert_allclose(np.max(chances, axis=1), expected, atol=1e-4)


@pytest.mark.core
@pytest.mark.parametrize(
    ("family", "task", "pooling", "message"),
    [
        ("modernbert", "classification", "last", "Use first or mean"),
        ("bert", "regression", "mean", "Use first,"),
        ("llama", "classification", "first", "Use last,"),
        ("modernbert", "masked_lm", "mean", "one output for each text"),
        ("vit", "classification", "mean", "one output for each text"),
    ],
)
def test_pooling_that_transformers_cannot_record_is_refused(
    tmp_path, family, task, pooling, message
):
    model = {"pretrained": tiny.configured(tmp_path, family).name, "pooling": pooling}
    with pytest.raises(UserError, match=rf"model\.pooling.*{message}"):
        find_source(settings(tmp_path / "run", task=task, model=model), None)


@pytest.mark.core
def test_a_sentencepiece_model_alone_makes_debertas_tokenizer(tmp_path):
    import sentencepiece
    from transformers import AutoTokenizer

    base, written = tiny.configured(tmp_path / "base", "deberta-v2"), io.BytesIO()
    special = {"pad": "[PAD]", "bos": "[CLS]", "eos": "[SEP]", "unk": "[UNK]"}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the film was good", "a dull, bad film", "the actors were fine"]),
        model_writer=written,
        vocab_size=28,
        minloglevel=2,
        **{f"{name}_id": index for index, name in enumerate(special)},
        **{f"{name}_piece": piece for name, piece in special.items()},
    )
    (base.files.folder / "spm.model").write_bytes(written.getvalue())
    described = {"do_lower_case": False, "vocab_type": "spm"}
    (base.files.folder / "tokenizer_config.json").write_text(json.dumps(described))
    write_preprocessor(base, tmp_path)

    text = "the good actors were  dull!"
    pieces = sentencepiece.SentencePieceProcessor(model_proto=written.getvalue()).encode(text)
    ours, saved = base.tokenizer(), AutoTokenizer.from_pretrained(tmp_path)
    assert ours(text, text).input_ids == [1, *pieces, 2, *pieces, 2]
    assert saved(text, add_special_tokens=False).input_ids == pieces
    assert ours.mask_token_id == saved.mask_token_id == 28


def test_what_pretraining_left_in_debertas_files_is_passed_over(tmp_path):
    theirs = tiny.tiny_model("deberta-v2", "masked_lm", legacy=False)
    theirs.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["legacy"], config["architectures"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    left = [
        "deberta.embeddings.word_embeddings._weight",
        "deberta.embeddings.position_embeddings._weight",
        "deberta.embeddings.position_embeddings.weight",
        "mask_predictions.classifier.weight",
    ]
    file = tmp_path / "model.safetensors"
    save_file(load_file(file) | {name: np.ones(2, np.float32) for name in left}, file)
    loaded = Pretrained.open(tmp_path).state_dict.load(HEAD)["backbone/stem/tokens/embedding"]
    np.testing.assert_array_equal(loaded.read(), theirs.get_input_embeddings().weight.detach())


@pytest.mark.slow
def test_an_answer_leaves_out_the_space_that_its_first_token_holds(tmp_path):
    base = tiny.tiny_folder(tmp_path / "base", "deberta-v2")
    vocabulary = json.loads((base / "tokenizer.json").read_text())
    vocabulary["model"]["vocab"] += [["▁red", 1.0], ["▁car", 1.0]]
    (base / "tokenizer.json").write_text(json.dumps(vocabulary))
    asked = {"question": ["what?"] * 8, "context": ["a red car"] * 8}
    changes = {"model": {"pretrained": str(base), "dropout": 0}, "task": "question_answering"}
    changes |= {"training.steps": 20, "optimizer.learning_rate": 0.02}
    run = train(tmp_path / "run", changes, train=asked | {"answers": ["red"] * 8})
    assert set(run.predict(asked)) == {"red"}


@pytest.mark.core
@pytest.mark.parametrize(
    ("config", "nearest"),
    [
        ({"model_type": "albert"}, "distilbert"),
        ({"model_type": "electra", "architectures": ["ElectraForMaskedLM"]}, "bert"),
        ({"model_type": "deberta"}, "deberta-v2"),
        ({"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"]}, "qwen3"),
        ({"model_type": "falcon", "auto_map": {"AutoModel": "own.Model"}}, "llama"),
        ({"model_type": "unheard", "architectures": ["UnheardForMaskedLM"]}, "modernbert"),
    ],
)
def test_a_refusal_names_the_nearest_model_that_works(tmp_path, config, nearest):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=rf"The nearest that works is {nearest}, such as \S+/"):
        Pretrained.open(tmp_path)
