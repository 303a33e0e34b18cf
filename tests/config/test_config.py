import subprocess
import sys
from pathlib import Path

import pytest

from jaxtrain import UserError
from jaxtrain.config.load import load_config, parse_overrides, resolve
from jaxtrain.config.units import parse_duration, parse_size

pytestmark = pytest.mark.core

LEAST = "output: runs/x\nmodel: {name: mlp}\ndata: {train: a.csv}\n"
SHIPPED = sorted((Path(__file__).parents[2] / "configs").glob("*.yaml"))


@pytest.fixture
def load(tmp_path):
    def from_text(text=LEAST, *settings, encoding="utf-8"):
        (tmp_path / "c.yaml").write_bytes(text.encode(encoding))
        return load_config(tmp_path / "c.yaml", parse_overrides(settings))

    return from_text


@pytest.mark.parametrize("written", ["1e-3", "1E-3", "1.0e-3", "0.0010", ".001", "'1e-3'"])
def test_a_learning_rate_is_a_number_however_it_is_written(load, written):
    assert load(LEAST + f"optimizer: {{learning_rate: {written}}}").optimizer.learning_rate == 0.001


@pytest.mark.parametrize("written", ["no", "on", "007", "1.10", "2026-01-01", "11:30", "5"])
def test_names_stay_as_typed(load, written):
    assert load(LEAST, f"data.target={written}").data.target == written


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_windows_files_are_read(load, encoding):
    assert load(LEAST.replace("runs/x", "é").replace("\n", "\r\n"), encoding=encoding).output == "é"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-32", "cp1252"])
def test_only_a_guess_at_the_encoding_is_warned_of(load, caplog, encoding):
    assert load(LEAST.replace("runs/x", "€3"), encoding=encoding).output == "€3"
    assert ("'€3' looks wrong" in caplog.text) == (encoding == "cp1252")


def test_the_encoding_of_the_data_is_not_that_of_the_config(load, caplog):
    assert load(LEAST.replace("a.csv", "a.csv, encoding: cp1252")).data.encoding == "cp1252"
    assert not caplog.text


def test_an_unknown_encoding_matters_only_outside_comments(load):
    assert load(LEAST + "seed: 3  # 種、乱数。", encoding="shift_jis").seed == 3
    with pytest.raises(UserError, match="Save it as UTF-8"):
        load(LEAST.replace("runs/x", "種、乱数。"), encoding="shift_jis")


def test_overrides_apply_in_order_and_one_batch_size_replaces_the_other(load):
    text = LEAST + "optimizer:\ntraining: {batch_size: 4, restore_best: no}"
    settings = "training.epochs=2", "training.epochs=5", "training.per_device_batch_size=3"
    config = resolve(load(text, *settings, "data.validation=0.20", "data.test=*.csv"), 8)
    assert (config.training.epochs, config.training.batch_size, config.training.restore_best) == (
        5,
        24,
        False,
    )
    assert (config.data.validation, config.data.test) == (0.2, "*.csv")


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        (
            "optimizer.learning_rat=1",
            "unknown key optimizer.learning_rat. Did you mean 'learning_rate'?",
        ),
        ("trainng.epochs=1", "unknown key trainng. Did you mean 'training'?"),
        ("epochs=1", "It belongs at training.epochs"),
        ("training.early_stopping.patiance=1", "Did you mean 'patience'?"),
        ("training.epochs=-1", "training.epochs is -1: it should be greater than 0"),
        ("training.epochs=true", "training.epochs is True"),
        ("training.epochs=2.5", "training.epochs is 2.5"),
        ("optimizer.learning_rate=nan", "optimizer.learning_rate is 'nan'"),
        (
            "optimizer=adam",
            "optimizer is 'adam', but it takes keys of its own: name, learning_rate",
        ),
        ("model.hidden=[8, big]", "model.hidden is 'big'"),
        ("model.channels=[8]", "channels is not an option of mlp"),
        ("model.pretrained=bert", "not name and pretrained"),
        ("data.validation=20", "between 0 and 1"),
        ("hardware.time_limit=30", "with its unit"),
        ("hardware.memory_limit=lots", "such as 500MB"),
        ("checkpoint.every=often", "checkpoint.every is 'often'"),
        ("training.plateau={}", "needs data.validation"),
        ("data=null", "data.train is missing"),
        ("nonsense", "write KEY=VALUE"),
    ],
)
def test_a_wrong_setting_is_named(load, setting, message):
    with pytest.raises(UserError) as error:
        load(LEAST, setting)
    assert message in str(error.value)


BOMB = "a0: &a0 [x, x, x, x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(40)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must hold keys and values"),
        (LEAST + "seed: 1\nseed: 2", "line 5: 'seed' is given twice"),
        (LEAST + "training:\n\tepochs: 1", "line 5.*spaces, not tabs"),
        (LEAST + "seed: !!python/object/apply:os.getpid []", "line 4"),
        (BOMB, "over 100,000 values"),
        ("a: &a [*a]", "over 100,000 values"),
        ("a: " + "[" * 1000, "is not YAML"),
        ("#" * 1_000_001, "over 1 MB"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_bad_file_is_refused(load, text, message):
    with pytest.raises(UserError, match=message):
        load(text)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ([], (1e-3, "constant", None)),
        (["model={pretrained: x}"], (5e-5, "linear", 1.0)),
        (["model={pretrained: x}", "optimizer.clip_norm=null"], (5e-5, "linear", None)),
        (["model={pretrained: x, freeze: backbone}"], (1e-3, "constant", None)),
        (["model={pretrained: x, lora: {rank: 4}}"], (2e-4, "linear", 1.0)),
    ],
)
def test_defaults_follow_the_kind_of_run(load, settings, expected):
    optimizer = resolve(load(LEAST, *settings), 1).optimizer
    assert (optimizer.learning_rate, optimizer.schedule, optimizer.clip_norm) == expected


def test_true_turns_a_section_on_and_false_turns_it_off(load):
    settings = "data.validation=0.1", "training.early_stopping=true", "training.plateau=false"
    training = load(LEAST, *settings).training
    assert (training.early_stopping.patience, training.plateau) == (5, None)


def test_units():
    assert [parse_duration(t) for t in ("30s", "5min", "1h30m", "2 hours")] == [30, 300, 5400, 7200]
    assert [parse_size(t) for t in ("2GB", "2GiB", "1.5 mb")] == [2 * 10**9, 2**31, 1_500_000]


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.stem)
def test_shipped_configs_are_valid(path):
    assert load_config(path).output == f"runs/{path.stem}"


def test_a_bad_config_is_refused_before_jax_is_imported():
    script = (
        "import sys, jaxtrain; from jaxtrain.cli.main import run\n"
        f"status = run(['train', '--config', {str(SHIPPED[0])!r}, '--set', 'sede=1'])\n"
        "print(status, {'jax', 'numpy', 'huggingface_hub'} & set(sys.modules))"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "2 set()\n"
    assert result.stderr.endswith("unknown key sede. Did you mean 'seed'?\n")


def test_an_empty_name_is_refused_in_plain_words(load):
    with pytest.raises(UserError, match=r"data\.train is '': it should be a string of at least 1"):
        load(LEAST.replace("a.csv", "''"))
