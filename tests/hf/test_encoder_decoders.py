"""T5 and Whisper against transformers: logits, gradients, the round trip, and what they write."""

from unittest import mock

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxtrain
from jaxtrain import UserError
from jaxtrain.hf.pretrained import Pretrained
from jaxtrain.hf.saving import save_model
from jaxtrain.tasks.seq2seq import _Texts
from tests.hf import tiny
from tests.hf.encoder_decoders import FLAN, folder_of, loaded, written_by_t5, written_by_whisper
from tests.run.runs import on_devices

torch = pytest.importorskip("torch")
soundfile = pytest.importorskip("soundfile")

READ = [list(range(3, 33)), [9, 8, 7, 1], [5] * 11]
WRITTEN = [[0, 4, 5], list(range(20)), [0]]


def examples(family):
    """Ours, with T5's packed; transformers' arguments; and where each of their rows is in ours."""
    written = tiny.padded(WRITTEN, 20)
    arguments = {"decoder_input_ids": torch.tensor(written.ids).long()}
    if family == "t5":
        read = tiny.padded(READ, 30)
        arguments |= {
            "input_ids": torch.tensor(read.ids),
            "attention_mask": torch.tensor(read.segments),
        }
        streams = {"inputs": [READ[:2], READ[2:]], "outputs": [WRITTEN[:2], WRITTEN[2:]]}
        return {name: tiny.packed(rows, 34) for name, rows in streams.items()}, arguments
    clips = np.random.default_rng(0).normal(0, 0.1, (3, 16_000)).astype(np.float32)
    arguments |= tiny.feature_extractor()(clips, sampling_rate=16_000, return_tensors="pt")
    return {"inputs": clips, "outputs": written}, arguments


@pytest.mark.parametrize(("family", "settings"), [("t5", {}), ("t5", FLAN), ("whisper", {})])
def test_logits_gradients_and_round_trip(tmp_path, family, settings):
    theirs = folder_of(tmp_path / "base", family, **settings)
    ours, base = tiny.load(tmp_path / "base", "seq2seq"), Pretrained.open(tmp_path / "base")
    streams, arguments = examples(family)
    expected = theirs(**arguments).logits[tiny.padded(WRITTEN, 20).segments > 0]
    cotangent = np.random.default_rng(2).normal(size=expected.shape).astype(np.float32)
    cotangent /= np.linalg.norm(cotangent)
    (expected * torch.tensor(cotangent)).sum().backward()

    def loss(model):
        logits = model(streams)[streams["outputs"].segments > 0]
        return (logits * cotangent).sum(), logits

    logits, gradients = tiny.gradients(ours, loss)
    np.testing.assert_allclose(logits, expected.detach(), atol=1e-4, rtol=0)
    save_model(base, tmp_path / "gradients", gradients, "seq2seq")
    saved = load_file(tmp_path / "gradients" / "model.safetensors")
    assert len(saved) == len(list(theirs.parameters()))
    for name, parameter in theirs.named_parameters():
        if "encoder.embed_positions" not in name:  # Whisper's are fixed.
            np.testing.assert_allclose(saved[name], parameter.grad, atol=1e-4, rtol=0, err_msg=name)

    save_model(base, tmp_path / "saved", tiny.weights_of(ours), "seq2seq")
    again = loaded(tmp_path / "saved", family)
    assert again.config.architectures == [type(theirs).__name__]
    for name, tensor in theirs.state_dict().items():
        assert again.state_dict()[name].equal(tensor), name
    assert again(**arguments).logits.equal(theirs(**arguments).logits)


def test_t5s_embedding_is_found_under_any_of_its_names(tmp_path):
    folder_of(tmp_path, "t5")
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["decoder.embed_tokens.weight"] = wanted = tensors.pop("shared.weight")
    save_file(tensors, tmp_path / "model.safetensors")
    np.testing.assert_array_equal(tiny.load(tmp_path, "seq2seq").tokens.embedding[...], wanted)


def test_lora_targets_that_name_only_some_attentions_are_refused(tmp_path):
    base = tiny.configured(tmp_path, "t5")
    assert base.lora_targets(["q", "v", "DenseReluDense.wo"]) == ["down", "query", "value"]
    with pytest.raises(UserError, match=r"'SelfAttention.q' is only some.*Write 'q'"):
        base.lora_targets(["SelfAttention.q"])


@pytest.mark.parametrize(("beams", "devices"), [(1, 1), (3, 2)])
def test_t5_writes_what_transformers_does(tmp_path, beams, devices):
    theirs, random = folder_of(tmp_path, "t5", num_layers=3, **FLAN), np.random.default_rng(0)
    # The end becomes about as likely as the likeliest tokens, so that lengths vary.
    first = theirs.generate(torch.tensor([READ[0]]), max_new_tokens=6)[0, -1]
    theirs.lm_head.weight.data[1] = 0.97 * theirs.lm_head.weight.data[first]
    theirs.lm_head.weight.data[1, ::3] *= 1.5
    theirs.save_pretrained(tmp_path)
    texts = ["".join(random.choice(list("abcdefgh "), n)) for n in random.integers(1, 30, 40)]
    wanted = written_by_t5(theirs, tmp_path, texts, max_new_tokens=14, num_beams=beams)
    assert len(set(map(len, wanted))) > 3
    with on_devices(devices):
        model = jaxtrain.load(tmp_path, settings={"generation.beams": beams})
        assert model.generate(texts, max_new_tokens=14) == wanted


@pytest.mark.parametrize(("cleans", "expected"), [(True, "a. b"), (False, "a . b")])
def test_spaces_are_cleaned_up_if_the_tokenizer_asks(tmp_path, cleans, expected):
    from transformers import AutoTokenizer

    folder_of(tmp_path, "t5")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path, clean_up_tokenization_spaces=cleans)
    tokenizer.save_pretrained(tmp_path)
    with on_devices(1):
        model = jaxtrain.load(tmp_path)
        with mock.patch.object(_Texts, "answer", autospec=True, return_value="") as answer:
            model.generate("a", max_new_tokens=1)
    reader, prompt, _ = answer.call_args.args
    assert reader.answer(prompt, tokenizer("a . b").input_ids) == expected


def test_a_sample_depends_on_its_seed_and_not_on_its_batch(tmp_path):
    folder_of(tmp_path, "t5")
    with on_devices(1):
        model, options = jaxtrain.load(tmp_path), {"temperature": 2.0, "max_new_tokens": 8}
        first, other, again = model.generate(["abc", "d", "abc"], **options)
        assert model.generate("d", **options) == other
        assert model.generate("abc", seed=1, **options) == again != first
        with pytest.raises(UserError, match="Beam search does not sample"):
            jaxtrain.load(tmp_path, settings={"generation.beams": 2}).generate("a", temperature=1)


@pytest.mark.product
@pytest.mark.parametrize(("beams", "language"), [(1, None), (3, "french")])
def test_whisper_writes_what_transformers_does(tmp_path, beams, language):
    theirs, time = folder_of(tmp_path / "model", "whisper"), np.arange(12_000) / 16_000
    clips = [(9000 * np.sin(pitch * time)).astype(np.int16) for pitch in (900, 4000, 9e3, 3e4)]
    for index, clip in enumerate(clips):
        soundfile.write(tmp_path / f"{index}.wav", clip, 16_000)
    options = {"max_new_tokens": 10, "num_beams": beams, "language": language, "task": "transcribe"}
    wanted = written_by_whisper(theirs, tmp_path / "model", clips, **options)
    settings = {"generation.beams": beams, "generation.max_new_tokens": 10}
    with on_devices(1):
        model = jaxtrain.load(tmp_path / "model", settings=settings | {"data.language": language})
        assert model.predict([tmp_path / f"{index}.wav" for index in range(4)]) == wanted


@pytest.mark.hub
@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_real_t5(name):
    base = Pretrained.open(name)
    theirs, ours = loaded(name, "t5"), tiny.load(name, "seq2seq")
    streams, arguments = examples("t5")
    logits = tiny.forward(ours, streams)[streams["outputs"].segments > 0]
    expected = theirs(**arguments).logits[tiny.padded(WRITTEN, 20).segments > 0].detach().numpy()
    print(name, np.abs(logits - expected).max())
    np.testing.assert_allclose(logits, expected, atol=1e-3, rtol=0)
    texts = [
        "translate English to German: The train to the coast leaves at nine, unless it snows.",
        "translate English to French: She mended the fence before the goats could notice.",
        "summarize: The council met on Monday to discuss the bridge, which has been shut since "
        "the flood. Engineers say that repairs will take a year. Shops want a ferry meanwhile.",
        "Why do cats sleep so much?",
    ]
    for beams in (1, 4):
        wanted = written_by_t5(theirs, base.files.folder, texts, max_new_tokens=30, num_beams=beams)
        with on_devices(1):
            model = jaxtrain.load(name, settings={"generation.beams": beams})
            assert model.generate(texts, max_new_tokens=30) == wanted


@pytest.mark.hub
def test_real_whisper_logits():
    from transformers import WhisperFeatureExtractor

    name = "openai/whisper-tiny"
    theirs, ours = loaded(name, "whisper"), tiny.load(name, "seq2seq")
    clip = np.sin(900 * (np.arange(480_000) / 16_000) ** 2)[None].astype(np.float32) / 4
    clip += np.random.default_rng(0).normal(0, 0.01, clip.shape)
    written = tiny.padded([[50258, 50259, 50359, 50363, 440, 3847]], 6)
    heard = WhisperFeatureExtractor()(clip, sampling_rate=16_000, return_tensors="pt")
    expected = theirs(**heard, decoder_input_ids=torch.tensor(written.ids).long()).logits.detach()
    logits = tiny.forward(ours, {"inputs": clip, "outputs": written})
    print(name, np.abs(logits - expected.numpy()).max())
    np.testing.assert_allclose(logits, expected, atol=1e-3, rtol=0)
