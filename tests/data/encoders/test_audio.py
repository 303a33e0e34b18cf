"""From audio files, however they are stored and named, to encoded clips."""

import io
import shutil
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
from scipy.signal import resample_poly

import jaxtrain
from jaxtrain.data.dataset import AUDIO, Ragged
from jaxtrain.data.encoders.audio import AudioInput, by_clip
from jaxtrain.data.encoders.base import TargetEncoder
from jaxtrain.data.encoders.encoder import Encoder, ModelNeeds
from jaxtrain.errors import UserError
from tests.data.encoders.helpers import prepared, rows_of, source, write_csv
from tests.data.sounds import recorded, tone, two_pitches
from tests.data.sources.reading import column, opened

HEARS_30_S = ModelNeeds("audio", max_samples=480_000)
UNLABELLED = Encoder(inputs=AudioInput(columns=["path"], shape=(480_000,)), target=None)


def clips(data):
    pieces = UNLABELLED.encode(source(data), targets=False)[0].ragged(AUDIO)
    return [pieces.row(index) / 32768 for index in range(len(pieces))]


@pytest.mark.parametrize(
    ("name", "rate", "channels", "subtype", "error"),
    [
        ("a.wav", 16000, 1, "PCM_16", 1e-4),
        ("a.WAV", 8000, 1, "PCM_U8", 0.01),
        ("a.wav", 96000, 6, "FLOAT", 1e-3),
        ("a.flac", 11025, 2, "PCM_24", 1e-3),
        ("a.mp3", 44100, 2, None, 0.02),
        ("a.ogg", 22050, 2, "VORBIS", 0.02),
        ("a.ogg", 48000, 1, "OPUS", 0.02),
    ],
)
def test_any_format_rate_and_channels_give_the_same_sound(
    tmp_path, name, rate, channels, subtype, error
):
    gains = np.linspace(0.5, 1.5, channels) if channels > 1 else np.ones(1)
    path = recorded(tmp_path / name, tone(440, 1, rate)[:, None] * gains, rate, subtype=subtype)
    (clip,) = clips(path)
    assert len(clip) == 16000
    assert np.sqrt(np.mean(np.square(clip - tone(440, 1))[400:-400])) < error


def test_resampling_in_blocks_is_resampling_the_whole(tmp_path):
    noise = np.random.default_rng(0).normal(0, 0.1, 22050 * 20 + 777)
    (clip,) = clips(recorded(tmp_path / "a.wav", noise, 22050, subtype="FLOAT"))
    np.testing.assert_allclose(clip, resample_poly(noise, 16000, 22050), atol=0.51 / 32768, rtol=0)


def test_a_table_a_folder_a_zip_and_python_give_the_same_examples(tmp_path):
    files = two_pitches(tmp_path / "clips", each=2)
    labels = [file.parent.name for file in files]
    relative = [file.relative_to(tmp_path / "clips").as_posix() for file in files]
    held = [{"bytes": file.read_bytes(), "path": file.name} for file in files]
    pq.write_table(pa.table({"audio": held, "label": labels}), tmp_path / "held.parquet")
    shutil.copytree(tmp_path / "clips", tmp_path / "listed")
    write_csv(tmp_path / "listed" / "metadata.csv", file_name=relative, label=labels)
    ids = [name.removesuffix(".wav") for name in relative]
    forms = [
        (str(tmp_path / "clips"), {}),
        (shutil.make_archive(tmp_path / "zipped", "zip", tmp_path / "clips"), {}),
        (write_csv(tmp_path / "a.csv", clip=[f"clips\\{n}" for n in relative], label=labels), {}),
        (write_csv(tmp_path / "b.csv", clip=relative, label=labels), {}),
        (write_csv(tmp_path / "c.csv", id=ids, label=labels), {"audio": str(tmp_path / "clips")}),
        (str(tmp_path / "listed"), {}),
        (str(tmp_path / "held.parquet"), {}),
        ((files, labels), {}),
        ({"file": relative, "label": labels}, {"audio": str(tmp_path / "zipped.zip")}),
    ]
    expected = [soundfile.read(file, dtype="int16")[0].tolist() for file in files]
    for data, options in forms:
        train = prepared(HEARS_30_S, data, **options).train
        assert rows_of(train, AUDIO) == expected, data
        assert train.column("targets").tolist() == [0, 0, 1, 1]


def test_a_changed_recording_changes_the_fingerprint(tmp_path):
    forms = tmp_path / "a.wav", write_csv(tmp_path / "t.csv", clip=["a.wav"]), [tmp_path / "a.wav"]
    seen = set()
    for hertz in (300, 300, 400):
        recorded(tmp_path / "a.wav", tone(hertz))
        seen |= {opened(form).fingerprint for form in forms}
    assert len(seen) == 2 * len(forms)


def encoded_as(form, samples, rate=16000, **options):
    soundfile.write(file := io.BytesIO(), samples, rate, format=form, **options)
    return file.getvalue()


NOISE = np.random.default_rng(0).normal(0, 0.1, 48000)
FLAC = encoded_as("FLAC", NOISE)
FAULTS = {
    "none.wav": (None, "there is no audio file 'none.wav'"),
    "empty.wav": (b"", "is empty"),
    "header.wav": (encoded_as("WAV", np.zeros(0)), "is empty"),
    "page.mp3": (b"<html>Not found</html>", "is damaged"),
    "phone.m4a": (b"\0\0\0\x20ftypM4A " + bytes(99), "is not WAV, FLAC, MP3 or OGG"),
    "cut.wav": (encoded_as("WAV", NOISE)[:60000], "is cut short"),
    "cut.flac": (encoded_as("FLAC", NOISE)[:40000], "is damaged|is cut short"),
    "cut.mp3": (encoded_as("MP3", NOISE)[:6000], "is cut short"),
    "cut.ogg": (encoded_as("OGG", NOISE)[:-1500], "is cut short"),
    "joined.mp3": (encoded_as("MP3", NOISE) * 2, "several files joined"),
    "joined.ogg": (encoded_as("OGG", NOISE) + encoded_as("OGG", -NOISE), "several files joined"),
    "piped.flac": (FLAC[:22] + bytes(4) + FLAC[26:], "does not state its length"),
    "nan.wav": (encoded_as("WAV", NOISE * np.nan, subtype="FLOAT"), "a sample of nan"),
    "loud.wav": (encoded_as("WAV", NOISE * 32768, subtype="FLOAT"), "full scale is 1"),
    "slow.wav": (encoded_as("WAV", NOISE, rate=1), "a rate of 1 Hz"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_bad_file_is_refused_with_its_row(tmp_path, name):
    content, cause = FAULTS[name]
    recorded(tmp_path / "good.wav")
    if content is not None:
        (tmp_path / name).write_bytes(content)
    table = write_csv(tmp_path / "t.csv", clip=["good.wav", name], label=["a", "b"])
    with pytest.raises(UserError, match=rf"t\.csv, line 3: .*({cause})") as error:
        prepared(HEARS_30_S, table)
    assert name in str(error.value)


def test_a_wav_file_from_a_pipe_is_whole(tmp_path):
    content = encoded_as("WAV", NOISE)
    (tmp_path / "a.wav").write_bytes(
        content[:4] + b"\xff" * 4 + content[8:40] + b"\xff" * 4 + content[44:]
    )
    assert len(clips(tmp_path / "a.wav")[0]) == len(NOISE)


def mixed_lengths(folder):
    """The first eight rows, which are read together, are all too long."""
    recorded(folder / "long.flac", np.zeros(480_001))
    recorded(folder / "full.flac", np.zeros(480_000))
    recorded(folder / "short.wav", tone(300, 1, 8000), 8000)
    paths = ["long.flac"] * 8 + ["short.wav", "long.flac", "full.flac", "short.wav"]
    return write_csv(folder / "t.csv", clip=paths, label=list("aaaaaaaabacb"))


def test_long_clips_are_dropped_and_counted_and_short_ones_stay_short(tmp_path):
    data = prepared(HEARS_30_S, mixed_lengths(tmp_path))
    assert data.train.source_rows().tolist() == [8, 10, 11]
    assert data.train.column("targets").tolist() == [1, 2, 1]
    assert data.train.columns[AUDIO].values.nbytes == 2 * 16000 * 32
    assert {
        "Dropped rows in train: 9 (the clip is over 30 s)",
        "Seconds of audio: median 1.0, 95th percentile 27.1, longest 30.0, total 32.0",
        "Sample rates: 16,000 Hz (10), 8,000 Hz (2)",
    } <= set(data.report.lines())


class Letters(TargetEncoder):
    kind: Literal["letters"] = "letters"

    @property
    def outputs(self):
        return 128

    def encode(self, rows, columns):
        return Ragged.of([[ord(text)] * ord(text) for text in rows.texts(columns[0])])


def test_targets_of_many_tokens_follow_the_clips_that_are_kept(tmp_path):
    encoder = Encoder(inputs=UNLABELLED.inputs, target=Letters(columns=["label"]))
    dataset, _ = encoder.encode(source(mixed_lengths(tmp_path)), targets=True)
    assert rows_of(dataset, "targets") == [[98] * 98, [99] * 99, [98] * 98]


def test_a_long_clip_is_split_at_pauses_and_loses_nothing(tmp_path):
    speech = tone(300, 70)
    speech[27 * 16000 : 27 * 16000 + 3200] = speech[55 * 16000 : 55 * 16000 + 3200] = 0
    paths = [recorded(tmp_path / "a.wav"), recorded(tmp_path / "b.wav", speech), tmp_path / "a.wav"]
    dataset, _ = UNLABELLED.encode(source(paths), targets=False)
    first, long, last = by_clip(rows_of(dataset, AUDIO), dataset)
    assert [len(first), len(long), len(last)] == [1, 3, 1]
    ends = np.cumsum([len(piece) for piece in long]) / 16000
    assert 27 < ends[0] < 27.2 and 55 < ends[1] < 55.2
    np.testing.assert_array_equal(np.concatenate(long), soundfile.read(paths[1], dtype="int16")[0])


@pytest.mark.parametrize("reads", ["numbers", "images", "words", "anything"])
def test_other_models_refuse_audio(tmp_path, reads):
    files = two_pitches(tmp_path / "clips", each=1)
    table = write_csv(tmp_path / "t.csv", clip=files, size=[1, 2], label=["a", "b"])
    for data in (str(tmp_path / "clips"), table):
        with pytest.raises(UserError, match=r"is audio, .* openai/whisper-tiny"):
            prepared(reads, data)
    assert prepared("numbers", table, inputs=["size"]).encoder.input_names == ["size"]


def test_an_audio_model_refuses_other_inputs(tmp_path):
    files = two_pitches(tmp_path / "clips", each=1)
    table = write_csv(tmp_path / "t.csv", one=files, two=files, size=[1, 2], label=["a", "b"])
    for inputs, cause in ((None, "several"), (["one", "size"], "several"), (["size"], "in 'one'")):
        with pytest.raises(UserError, match=cause):
            prepared(HEARS_30_S, table, inputs=inputs)
    stray = write_csv(tmp_path / "s.csv", clip=[*files, "NA"], label=["a", "b", "a"])
    with pytest.raises(UserError, match=r"s\.csv, line 4: 'clip' holds 'NA'"):
        prepared(HEARS_30_S, stray)
    with pytest.raises(UserError, match=r"names none that can be found.*data\.audio"):
        prepared(HEARS_30_S, write_csv(tmp_path / "u.csv", clip=["x.wav"] * 2, label=["a", "b"]))


def test_a_cover_picture_and_other_formats_do_not_become_examples(tmp_path, caplog):
    files = two_pitches(tmp_path, each=1)
    for name in ("cover.jpg", "low/phone.m4a"):
        (tmp_path / name).touch()
    assert [Path(path) for path in column(opened(tmp_path), "path")] == files
    assert "phone.m4a" in caplog.text


def test_init_chooses_whisper_for_a_folder_and_for_a_table(tmp_path):
    files = two_pitches(tmp_path / "train")
    names = [f"{file.parent.name}/{file.name}" for file in files]
    table = write_csv(tmp_path / "train.csv", file=names, pitch=[f.parent.name for f in files])
    for data, target in ((tmp_path / "train", None), (table, "pitch")):
        config = jaxtrain.suggest(data)
        assert config["task"] == "classification" and config["data"].get("target") == target
        assert config["model"] == {"pretrained": "openai/whisper-tiny", "freeze": "backbone"}
