"""Whisper's encoder and its classifier, with transformers and peft as the judges."""

import json

import jax
import numpy as np
import pytest
import soundfile
from jax import export

import jaxtrain
from jaxtrain.errors import UserError
from jaxtrain.hf.pretrained import Pretrained
from jaxtrain.kernels.context import active_platform
from jaxtrain.kernels.spectrogram import log_mel
from jaxtrain.training.job import new_job
from tests.data.sounds import recorded, tone, two_pitches
from tests.hf import tiny
from tests.run.runs import (
    assert_same_run,
    assert_same_weights,
    settings,
    train,
    train_until,
    weights,
)

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")


def speech_like(samples):
    """Loud and faint, low and high, and then the silence of padding."""
    random, time = np.random.default_rng(0), np.arange(samples * 3 // 4) / 16000
    clip = np.sin(2 * np.pi * 900 * time**2) * np.sin(time) ** 2 / 2
    clip += random.normal(0, 0.01, len(time))
    return np.pad(clip, (0, samples - len(clip))).astype(np.float32)


def exact_features(clips, bands):
    """By transformers' NumPy path, whose transform is in float64. PyTorch's is in float32."""
    return transformers.WhisperFeatureExtractor(bands)._np_extract_fbank_features(clips, "cpu")


@pytest.mark.parametrize("bands", [80, 128])
def test_the_spectrogram_is_that_of_transformers(bands):
    noise = np.random.default_rng(1).normal(0, 1e-3, 480_000)
    clips = np.stack([speech_like(480_000), noise, 0 * noise]).astype(np.float32)
    ours = jax.jit(log_mel, static_argnums=1)(clips, bands)
    np.testing.assert_allclose(ours.swapaxes(1, 2), exact_features(clips, bands), atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A plain Whisper: a decoder and a tokenizer, and no classifier."""
    folder = tmp_path_factory.mktemp("whisper")
    classifier = tiny.tiny_model("whisper", "classification")
    config = transformers.WhisperConfig(**tiny.SETTINGS["whisper"])
    model = transformers.WhisperForConditionalGeneration(config)
    model.model.encoder.load_state_dict(classifier.encoder.state_dict())
    model.save_pretrained(folder)
    tokenizer = transformers.WhisperTokenizer(tiny.tiny_tokenizer("gpt2").get_vocab(), [])
    transformers.WhisperProcessor(tiny.feature_extractor(), tokenizer).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return two_pitches(tmp_path_factory.mktemp("pitches"))


def recipe(base, files, **model):
    return {
        "model": {"pretrained": str(base), **model},
        "data": {"train": str(files[0].parents[1]), "validation": 0.3},
        "training": {"batch_size": 4, "steps": 8},
        "optimizer.learning_rate": 0.02,
        "logging.every": 1,
    }


def pipeline_probabilities(folder, files):
    classify = transformers.pipeline("audio-classification", str(folder), device="cpu")
    answers = classify([soundfile.read(file, dtype="float32")[0] for file in files])
    return [[a["score"] for a in sorted(each, key=lambda a: a["label"])] for each in answers]


def test_the_backbone_gives_every_position_also_when_padded_for_a_tpu(base):
    ours = tiny.load(base, "classification").backbone
    waveforms, arguments, _ = tiny.sample_inputs("whisper", "classification")
    expected = transformers.WhisperModel.from_pretrained(base).encoder(**arguments)[0].detach()
    for platform in ("cpu", "tpu"):
        with active_platform(platform):
            np.testing.assert_allclose(tiny.forward(ours, waveforms), expected, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_fine_tuning_continues_exactly_and_the_pipeline_agrees(base, files, tmp_path):
    changes = recipe(base, files, dropout=0.1)
    run = train(tmp_path / "run", changes)
    train_until(3, tmp_path / "stopped", changes)
    train(tmp_path / "stopped", changes)
    assert_same_run(tmp_path / "run", tmp_path / "stopped")

    theirs = pipeline_probabilities(run.folder / "model", files)
    np.testing.assert_allclose(run.predict(files, probabilities=True), theirs, atol=1e-4)
    assert list(run.predict(files)) == [file.parent.name for file in files]
    before = Pretrained.open(base).state_dict.tensors
    same = [
        name
        for name, array in weights(run.folder).items()
        if name.startswith("encoder") and np.array_equal(array, before[f"model.{name}"].read())
    ]
    assert same == ["encoder.embed_positions.weight"]
    processor = transformers.AutoProcessor.from_pretrained(run.folder / "model")
    assert processor.tokenizer.tokenize("ab") == ["a", "b"]
    assert (run.folder / "model" / "generation_config.json").is_file()


@pytest.mark.slow
def test_fsdp_and_microbatches_change_nothing(base, files, tmp_path):
    changes = recipe(base, files) | {"optimizer.name": "sgd", "training.steps": 2}
    train(tmp_path / "one", changes)
    hardware = {"sharding": "fsdp", "microbatch_size": 2, "remat": True}
    train(tmp_path / "two", changes | {"hardware": hardware}, devices=2)
    assert_same_weights(tmp_path / "one", tmp_path / "two", 1e-5)


@pytest.mark.slow
def test_a_lora_adapter_loads_in_peft(base, files, tmp_path):
    from peft import PeftModel

    lora = {"rank": 2, "targets": ["q_proj", "k_proj", "fc1"]}
    run = train(tmp_path / "run", recipe(base, files, lora=lora))
    plain = transformers.AutoModelForAudioClassification.from_pretrained(base)
    clips = [soundfile.read(file, dtype="float32")[0] for file in files]
    inputs = tiny.feature_extractor()(clips, sampling_rate=16000, return_tensors="pt")
    theirs = PeftModel.from_pretrained(plain, run.folder / "model")(**inputs).logits.softmax(-1)
    ours = run.predict(files, probabilities=True)
    np.testing.assert_allclose(ours, theirs.detach(), atol=1e-4)
    run.export(tmp_path / "merged", "hf")
    np.testing.assert_allclose(ours, pipeline_probabilities(tmp_path / "merged", files), atol=1e-4)
    reloaded = jaxtrain.load(tmp_path / "merged").predict(files, probabilities=True)
    np.testing.assert_allclose(ours, reloaded, atol=1e-4)


@pytest.mark.slow
def test_a_frozen_encoder_runs_once_and_long_clips_are_averaged(base, files, tmp_path):
    changes = recipe(base, files, freeze="backbone")
    job = new_job(settings(tmp_path / "run", changes), 1)
    assert job.dataset("train").column("backbone.features").shape == (8, 16)
    run = train(tmp_path / "run", changes)

    # The pause is where it is cut, into 0.95 s and 0.55 s.
    long = np.concatenate([tone(3000, 0.9), np.zeros(1600), tone(200, 0.5)])
    parts = {"whole": long, "start": long[:15200], "end": long[15200:]}
    paths = [recorded(tmp_path / f"{name}.wav", samples) for name, samples in parts.items()]
    logs, features = (
        np.log(run.predict(paths, probabilities=True)),
        run.predict(paths, features=True),
    )
    for whole, start, end in (logs[:, 1] - logs[:, 0], features):
        np.testing.assert_allclose(whole, (0.95 * start + 0.55 * end) / 1.5, atol=1e-5)
    scores = run.evaluate(paths, ["high", "high", "low"])
    assert (scores["examples"], scores["dropped_rows"]) == (2, {"the clip is over 1 s": 1})

    run.export(tmp_path / "model.stablehlo", "stablehlo")
    exported = export.deserialize(bytearray((tmp_path / "model.stablehlo").read_bytes()))
    logits = exported.call(np.pad(soundfile.read(paths[2], dtype="int16")[0], (0, 7200))[None])
    np.testing.assert_allclose(jax.nn.log_softmax(logits[0]), logs[2], atol=1e-4)


@pytest.mark.parametrize("model", [{}, {"freeze": ["stem"]}])
def test_flops_are_those_that_pytorch_counts(base, files, tmp_path, model):
    from torch.utils.flop_counter import FlopCounterMode

    job = new_job(settings(tmp_path / "run", recipe(base, files, **model)), 1)
    theirs = tiny.tiny_model("whisper", "classification")
    theirs.set_attn_implementation("eager")
    for convolution in (theirs.encoder.conv1, theirs.encoder.conv2):
        convolution.requires_grad_(not model)
    with FlopCounterMode(display=False) as counter:
        theirs.encoder(torch.ones(1, 80, 100))[0].sum().backward()
    head = 6 * (16 * 8 + 8 * 2)
    assert job.flops_per_example == counter.get_total_flops() + head


@pytest.mark.parametrize(
    "setting",
    [{"apply_spec_augment": True}, {"encoder_layerdrop": 0.1}, {"use_weighted_layer_sum": True}],
)
def test_settings_that_are_not_implemented_are_refused(tmp_path, setting):
    with pytest.raises(UserError, match=next(iter(setting))):
        tiny.configured(tmp_path, "whisper", **setting)


@pytest.mark.parametrize("setting", [{"dither": 1e-4}, {"feature_size": 128}, {"hop_length": 80}])
def test_another_feature_extractor_is_refused(tmp_path, setting):
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(setting))
    with pytest.raises(UserError, match=next(iter(setting))):
        tiny.configured(tmp_path, "whisper").feature_extractor()


@pytest.mark.hub
def test_real_weights():
    name, clip = "openai/whisper-tiny", speech_like(480_000)
    ours = tiny.load(name, "classification")
    theirs = transformers.AutoModelForAudioClassification.from_pretrained(name, num_labels=3)
    for layer in ("projector", "classifier"):  # It has no head, so both get the same new one.
        own, new = getattr(ours.head, layer), getattr(theirs, layer)
        new.weight.data = torch.tensor(np.array(own.kernel[...]).T)
        new.bias.data = torch.tensor(np.array(own.bias[...]))
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    with torch.no_grad():
        logits = theirs(**extractor(clip, sampling_rate=16000, return_tensors="pt")).logits.numpy()
        # In float32, PyTorch's own vectors are over 1e-3 from these.
        vectors = theirs.double().encoder(torch.tensor(exact_features(clip[None], 80)).double())
    hidden = tiny.forward(ours.backbone, clip[None])
    pairs = {
        "vectors": (hidden, vectors[0].numpy()),
        "logits": (ours.head(ours.pool(hidden)), logits),
    }
    for what, (found, expected) in pairs.items():
        difference = np.abs(found - expected).max()
        print(f"\n{name}, {what}: largest difference {difference:.1e}")
        assert difference < 1e-3
