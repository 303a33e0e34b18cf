"""Real processes: signals, kills, locks, failing mirrors and several hosts."""

import os
import shutil
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest

import jaxtrain
from jaxtrain import JaxtrainError, UserError
from tests.checkpoints.faults import Remote
from tests.run.runs import (
    ROOT,
    assert_same_run,
    assert_same_weights,
    command,
    finish,
    records,
    saved_steps,
    settings,
    summary,
    train,
    train_until,
    write_config,
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_stops_and_meanwhile_a_second_command_is_refused(tmp_path, number):
    endless = {"training.steps": 10**7, "logging.every": 1}
    process = command(
        "train", "--config", write_config(tmp_path, settings(tmp_path / "run", endless))
    )
    try:
        next(line for line in process.stderr if line.startswith("Epoch"))
        with pytest.raises(UserError, match="nother process"):
            train(tmp_path / "run", endless)
    finally:
        process.send_signal(number)
    out, err = finish(process, 128 + number)
    assert "Traceback" not in err
    assert "The same command continues" in out
    stopped = summary(tmp_path / "run")
    assert (stopped["status"], [stopped["steps"]]) == ("interrupted", saved_steps(tmp_path / "run"))


def test_killed_runs_end_where_straight_ones_do():
    pytest.importorskip("torch")
    script = [sys.executable, ROOT / "scripts" / "kill_check.py", "--kills", "6"]
    result = subprocess.run(
        script, env=os.environ | {"JAX_NUM_CPU_DEVICES": "1"}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "6 kills" in result.stdout


SMALL = {"data.limit": 40, "training.batch_size": 8, "logging.every": 1, "checkpoint.every": 2}


def test_a_mirror_that_vanishes_and_returns_catches_up(tmp_path, caplog):
    remote = Remote(tmp_path / "bucket")

    def flicker(record):
        remote.set(down=3 <= record["step"] < 12, latency=0.001)

    run = train(
        tmp_path / "local", SMALL | {"checkpoint.mirror": remote.url()}, callbacks=[flicker]
    )
    assert any(
        record.levelname == "WARNING" and "mirror" in record.message for record in caplog.records
    )
    assert_same_run(run.folder, remote.folder / "run")
    assert jaxtrain.load(remote.url()).evaluate() == run.evaluate()


def test_a_mirror_that_fails_to_the_end_is_an_error_that_names_the_local_copy(tmp_path):
    remote = Remote(tmp_path / "bucket")
    changes = SMALL | {"checkpoint.mirror": remote.url()}
    with pytest.raises(JaxtrainError, match=str(tmp_path / "local")):
        train(tmp_path / "local", changes, callbacks=[lambda record: remote.set(down=True)])
    assert summary(tmp_path / "local")["status"] == "finished"
    remote.set()
    train(tmp_path / "local", changes)
    assert_same_run(tmp_path / "local", remote.folder / "run")


def test_an_output_on_drive_is_staged_and_survives_the_machine(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXTRAIN_DRIVE", str(tmp_path / "drive"))
    output = tmp_path / "drive" / "MyDrive" / "run"
    with pytest.raises(UserError, match=r"drive\.mount"):
        train(output, SMALL)
    assert not (tmp_path / "drive").exists()

    output.parent.mkdir(parents=True)
    train_until(7, output, SMALL)
    [staged] = (
        path.parent
        for path in jaxtrain.config.cache.cache_folder("staged").glob("run-*/run.json")
        if path.read_text() == (output / "run.json").read_text()
    )
    shutil.rmtree(staged)
    assert train(output, SMALL).summary["resumed_from"] == 7
    assert_same_run(train(tmp_path / "straight", SMALL).folder, output)


def on_two_hosts(config, working_folders, status=0, flags=()):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    join = f"hardware.distributed={{coordinator: '{address}', processes: 2, process_id: %d}}"
    hosts = [
        command("train", "--config", config, "--set", join % host, *flags, devices=2, cwd=folder)
        for host, folder in enumerate(working_folders)
    ]
    try:
        return [finish(host, status)[1] for host in hosts]
    finally:
        for host in hosts:
            host.kill()


def test_hosts_that_do_not_share_the_output_are_told_so(tmp_path):
    (tmp_path / "other").mkdir()
    said = on_two_hosts(write_config(tmp_path, settings("run")), [tmp_path, tmp_path / "other"], 2)
    assert all("not every host sees the same" in message for message in said)


@pytest.mark.core
def test_two_hosts_match_one_and_their_run_continues_on_one(tmp_path):
    changes = SMALL | {
        "data.validation": 0.25,
        "training.batch_size": 6,
        "hardware.sharding": "fsdp",
    }
    changes |= {"optimizer.name": "sgd", "optimizer.momentum": 0.9, "optimizer.learning_rate": 0.05}
    changes |= {"data.augment": ["flip"], "checkpoint.every": "1h"}
    config = write_config(tmp_path, settings(tmp_path / "two", changes | {"training.epochs": 2}))
    main_said, other_said = on_two_hosts(config, [tmp_path] * 2)
    assert "4 CPU devices on 2 hosts" in main_said
    assert "Epoch" not in other_said

    assert train(tmp_path / "two", changes).summary["resumed_from"] == 10
    train(tmp_path / "one", changes)
    assert_same_weights(tmp_path / "one", tmp_path / "two", 1e-5)
    for split in ("train", "validation"):
        np.testing.assert_allclose(
            records(tmp_path / "one", split), records(tmp_path / "two", split), atol=1e-5
        )


def test_two_hosts_bring_a_run_back_from_its_mirror_and_then_restart_it_with_folds(tmp_path):
    changes = SMALL | {"checkpoint.mirror": tmp_path / "mirror", "training.steps": 2}
    train(tmp_path / "lost", changes)
    config = write_config(tmp_path, settings(tmp_path / "two", changes | {"training.steps": 4}))
    on_two_hosts(config, [tmp_path] * 2)
    assert (summary(tmp_path / "two")["resumed_from"], summary(tmp_path / "mirror")["steps"]) == (
        2,
        4,
    )
    on_two_hosts(config, [tmp_path] * 2, flags=["--restart", "--set", "data.folds=2"])
    assert len(summary(tmp_path / "mirror")["folds"]) == 2
    assert_same_run(tmp_path / "two.old-1", tmp_path / "mirror.old-1")


def test_two_hosts_save_and_restore_stacked_blocks(tmp_path):
    (tmp_path / "text.txt").write_text("a few words, and then some more. " * 40)
    model = {"name": "gpt", "vocabulary": 260, "embedding": 16, "layers": 2, "heads": 2}
    changes = {"task": "causal_lm", "model": model, "optimizer.name": "sgd"}
    changes |= {"data": {"train": tmp_path / "text.txt", "max_length": 8}}
    changes |= {"optimizer.momentum": 0.9, "training.batch_size": 4}
    looped = changes | {"hardware": {"sharding": "fsdp", "remat": True}}
    for steps in (2, 4):
        config = settings(tmp_path / "two", looped | {"training.steps": steps})
        on_two_hosts(write_config(tmp_path, config), [tmp_path] * 2)
    assert (
        summary(tmp_path / "two")["plan"]["scan"],
        summary(tmp_path / "two")["resumed_from"],
    ) == (True, 2)
    train(tmp_path / "one", changes | {"training.steps": 4})
    assert_same_weights(tmp_path / "one", tmp_path / "two", 1e-6)
