import errno
from pathlib import Path
from types import SimpleNamespace

from jaxtrain.hardware.program_cache import TUNING, LocalFolder


def test_a_full_disk_costs_autotuning_results_one_warning(tmp_path, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    folder = LocalFolder(tmp_path, SimpleNamespace(platform="gpu", device_kind="Tesla T4"))
    monkeypatch.setattr(Path, "write_bytes", full)
    for name in "ab":
        folder.add_tuning({f"{TUNING}/{name}.textproto": b"gemm {}"})
    assert caplog.messages == [
        "Compiled programs are not kept on this disk: [Errno 28] No space left on device. "
        "Set JAXTRAIN_CACHE elsewhere."
    ]
    assert not list((folder.for_jax / TUNING).iterdir())
