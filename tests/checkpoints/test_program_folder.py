import errno
import os
import shutil
import threading
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src import compilation_cache as jax_cache

import jaxtrain
from jaxtrain.checkpoints import program_folder
from jaxtrain.checkpoints.program_folder import choose_folder, keeping_programs
from jaxtrain.config.schema import HardwareConfig
from jaxtrain.errors import UserError
from jaxtrain.hardware import devices, program_cache, program_files
from jaxtrain.kernels import fused
from jaxtrain.kernels.attention import Inputs, Settings
from tests.hardware import children
from tests.run import runs

pytestmark = pytest.mark.filterwarnings("error:Error .* persistent compilation cache")

HIT, MISS = (1, 0), (0, 1)
EVENTS = []
jax.monitoring.register_event_listener(lambda event, **_: EVENTS.append(event))
GPU = SimpleNamespace(platform="gpu", device_kind="Tesla T4")


def counts():
    """Hits and misses since the last call."""
    found = tuple(EVENTS.count(f"/jax/compilation_cache/cache_{x}") for x in ("hits", "misses"))
    EVENTS.clear()
    return found


def compile_program(factor=2):
    counts()
    assert jax.jit(lambda x: x * factor)(np.float32(3)).item() == 3 * factor
    return counts()


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


@pytest.fixture
def lasting(tmp_path, monkeypatch):
    (tmp_path / "drive" / "MyDrive").mkdir(parents=True)
    monkeypatch.setenv("JAXTRAIN_DRIVE", str(tmp_path / "drive"))
    return tmp_path / "drive" / "MyDrive" / "jaxtrain-programs"


@pytest.fixture
def machine(tmp_path, lasting):
    """Starts a run as a new process would, on the machine whose disk has this name."""

    @contextmanager
    def start(name, folder=lasting, device=None):
        patch.setenv("JAXTRAIN_CACHE", str(tmp_path / name))
        patch.setattr(program_cache, "_local_folders", {})
        patch.setattr(program_cache, "_small_programs", {})
        device = device or jax.devices()[0]
        devices._use_compilation_cache(device)
        jax_cache.reset_cache()
        with keeping_programs(folder, tmp_path / "run", device):
            yield

    with pytest.MonkeyPatch.context() as patch:
        yield start
    devices.start_backend(HardwareConfig())
    jax_cache.reset_cache()


@pytest.fixture(params=["bundled", "alone"])
def either_size(request, monkeypatch):
    if request.param == "alone":
        monkeypatch.setattr(program_files, "SMALL_BYTES", 0)


def train_and_predict(output, steps):
    config = runs.settings(output, {"training.steps": steps, "optimizer.schedule": "linear"})
    run = jaxtrain.train(config)
    training = counts()
    jaxtrain.load(output).predict(np.zeros((2, 8, 8, 1), np.float32))
    return {"steps": run.summary["steps"], "train": training, "predict": counts()}


@pytest.mark.slow
def test_a_run_made_longer_on_a_new_machine_with_only_drive_compiles_nothing(tmp_path, lasting):
    output = lasting.with_name("run")

    def on(name, steps):
        disk = {"JAXTRAIN_CACHE": str(tmp_path / name), "JAX_NUM_CPU_DEVICES": "1"}
        return children.results(children.start(train_and_predict, str(output), steps, **disk))[0]

    first = on("first", 3)
    assert not list(output.rglob("*.zip"))
    second = on("second", 7)
    assert (second["steps"], runs.summary(output)["resumed_from"]) == (7, 3)
    for part in ("train", "predict"):
        assert first[part][1] > 0
        assert second[part][0] > second[part][1] == 0


@pytest.mark.core
def test_a_program_reaches_a_machine_with_other_paths(machine, lasting, either_size):
    with machine("first"):
        assert compile_program() == MISS
    with machine("second"):
        assert (compile_program(2), compile_program(3)) == (HIT, MISS)
    with machine("second", folder=None):
        assert compile_program() == HIT
    with machine("third", folder=None):
        assert compile_program() == MISS


def test_programs_are_copied_while_the_run_goes_on(machine, lasting, monkeypatch):
    monkeypatch.setattr(program_folder, "GATHER_SECONDS", 0.01)
    with machine("first"):
        for factor in range(3):
            compile_program(factor)
        for thread in threading.enumerate():
            if thread.name == "jaxtrain-programs":
                thread.join(60)
        [bundle] = lasting.iterdir()
        assert len(program_files.read(bundle)) == 3


def test_a_later_run_in_the_process_gets_the_earlier_ones_programs(machine, lasting, tmp_path):
    with machine("first", folder=None):
        compile_program(2)
        with keeping_programs(lasting, tmp_path / "later", jax.devices()[0]):
            compile_program(3)
        compile_program(4)
    with machine("second"):
        assert [compile_program(factor) for factor in (2, 3, 4)] == [HIT, HIT, MISS]


DAMAGE = {
    "empty": lambda data: b"",
    "cut": lambda data: data[: len(data) // 2],
    "zeroed": lambda data: bytes(len(data)),
    "hole": lambda data: data[: len(data) // 2] + bytes(16) + data[len(data) // 2 + 16 :],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_program_is_rebuilt_once(machine, lasting, tmp_path, caplog, damage, either_size):
    def harm(*folders):
        for folder in folders:
            [file] = folder.iterdir()
            file.write_bytes(DAMAGE[damage](file.read_bytes()))

    def on(name, **options):
        with machine(name, **options):
            return compile_program()

    local = tmp_path / "first" / "compilation"
    assert on("first") == MISS
    harm(local)
    assert (on("first"), on("first", folder=None)) == (HIT, HIT)
    harm(local, lasting)
    assert (on("first"), on("first", folder=None), on("second")) == (MISS, HIT, HIT)
    assert not warnings_in(caplog)


@pytest.mark.core
def test_autotuning_results_last_and_xla_sees_no_damaged_one(machine, lasting, tmp_path):
    def results():
        return Path(jax.config.jax_compilation_cache_dir, program_cache.TUNING)

    def seen_on(name, factor, device=GPU, **options):
        with machine(name, device=device, **options):
            compile_program(factor)
            return {path.name: path.read_text() for path in results().rglob("*")}

    with machine("first", device=GPU):
        (results() / "tmp").mkdir(parents=True)
        (results() / "tmp" / "half.textproto").write_text("ge")
        (results() / "a-B_1.textproto").write_text("gemm {}")
        compile_program()
        (results() / "a-B_1.textproto").write_text("\0")
    whole = {"a-B_1.textproto": "gemm {}"}
    assert seen_on("first", 3, folder=None) == whole
    assert seen_on("second", 4) == whole
    assert seen_on("third", 5, SimpleNamespace(**vars(GPU) | {"device_kind": "L4"})) == {}
    for file in (tmp_path / "first" / "compilation").iterdir():
        file.write_bytes(file.read_bytes().replace(b"gemm", bytes(4)))
    assert seen_on("first", 6, folder=None) == {}
    assert seen_on("first", 7) == whole


@pytest.mark.parametrize("fault", ["unmounted", "full", "a file"])
def test_a_failing_folder_costs_one_warning(machine, lasting, monkeypatch, caplog, fault):
    write = Path.write_bytes

    def write_unless_on_drive(path, data):
        if path.parent == lasting:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, data)

    if fault == "unmounted":
        lasting.parent.rmdir()
    elif fault == "full":
        monkeypatch.setattr(Path, "write_bytes", write_unless_on_drive)
    else:
        lasting.touch()
    with machine("first"):
        assert [compile_program(factor) for factor in (2, 3, 2)] == [MISS, MISS, HIT]
    [warning] = warnings_in(caplog)
    assert str(lasting) in warning
    assert lasting.parent.exists() == (fault != "unmounted")


def compile_beside_a_hung_folder(folder):
    program_folder.ANSWER_SECONDS = program_folder.FINISH_SECONDS = 0.1
    program_folder.check_mounted = lambda path: threading.Event().wait()
    program_folder.logger.warning = lambda *message: warned.append(message)
    warned, device = [], devices.start_backend(HardwareConfig())[0]
    with program_cache.backed_by(program_folder.ProgramFolder(Path(folder), device)):
        return [compile_program(2), compile_program(3), len(warned)]


def test_a_hung_folder_stops_neither_compiling_nor_the_exit(lasting, tmp_path):
    child = children.start(
        compile_beside_a_hung_folder, str(lasting), JAXTRAIN_CACHE=str(tmp_path / "disk")
    )
    assert children.results(child) == [[[0, 1], [0, 1], 1]]


def test_both_folders_drop_only_their_own_least_used_files(machine, lasting, tmp_path, monkeypatch):
    monkeypatch.setattr(program_files, "SMALL_BYTES", 0)
    monkeypatch.setattr(program_folder, "LASTING_FILES", 2)
    monkeypatch.setattr(program_cache, "LOCAL_FILES", 2)
    folders = lasting, tmp_path / "first" / "compilation"
    with machine("first"):
        compile_program(2), compile_program(3)
    for folder in folders:
        for name in ("notes.txt", "jaxtrain-0.1.zip"):
            (folder / name).write_text("mine")
        for path in folder.iterdir():
            os.utime(path, (1, 1))
    with machine("first"):
        assert (compile_program(2), compile_program(4)) == (HIT, MISS)
    for folder in folders:
        assert len(list(folder.iterdir())) == 4
        assert {(folder / n).read_text() for n in ("notes.txt", "jaxtrain-0.1.zip")} == {"mine"}
    for name, folder in (("first", None), ("second", lasting)):
        with machine(name, folder):
            assert [compile_program(factor) for factor in (2, 4, 3)] == [HIT, HIT, MISS]


def test_sizes_are_bounded_and_nothing_fills_the_trash(tmp_path, monkeypatch):
    old, new = (tmp_path / program_files.file_name(name) for name in "ab")
    for time, path in enumerate((old, new)):
        path.write_bytes(bytes(60))
        os.utime(path, (time, time))
    os.link(old, tmp_path / "trash")
    program_files.prune(tmp_path, size=100, count=10)
    assert {p.name: p.stat().st_size for p in tmp_path.iterdir()} == {new.name: 60, "trash": 0}
    monkeypatch.setattr(program_files, "BUNDLE_BYTES", 2)
    assert list(program_files.merged({"a": b"1", "b": b"2"}, {"a": b"1", "c": b"3"})) == ["a", "c"]


def test_the_users_own_jax_folder_is_the_local_one(machine, tmp_path):
    with machine("first"):
        compile_program()
    with machine("second"):
        ours = jax.config.jax_compilation_cache_dir
        jax.config.update("jax_compilation_cache_dir", str(tmp_path / "own"))
        try:
            jax_cache.reset_cache()
            assert (compile_program(2), compile_program(3)) == (HIT, MISS)
        finally:
            jax.config.update("jax_compilation_cache_dir", ours)
    assert len(list((tmp_path / "own").glob("*-cache"))) == 2
    assert not list((tmp_path / "second" / "compilation").iterdir())
    with machine("third"):
        assert compile_program(3) == HIT


def test_an_unknown_jax_costs_only_the_lasting_folder(machine, lasting, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.delattr(jax_cache, "get_file_cache")
        assert not program_cache.replace_jax_cache(object)
    monkeypatch.setattr(program_cache, "is_available", lambda: False)
    with machine("first"):
        assert (compile_program(), compile_program()) == (MISS, HIT)
    assert len(warnings_in(caplog)) == 1
    assert not lasting.exists()


def test_which_folder_a_run_gets(lasting, tmp_path, monkeypatch):
    here, on_drive = str(tmp_path / "run"), str(lasting.with_name("run"))
    assert choose_folder("auto", on_drive, None, "cpu") == lasting
    assert choose_folder("auto", here, on_drive, "cpu") == lasting
    assert choose_folder("auto", here, "gs://bucket/run", "cpu") is None
    assert choose_folder("auto", str(lasting.parent), None, "cpu") is None
    assert choose_folder(str(tmp_path), here, on_drive, "cpu") == tmp_path
    (tmp_path / "link").symlink_to(here)
    (tmp_path / "other" / ".mirror").mkdir(parents=True)
    for inside in (here, f"{on_drive}/programs", tmp_path / "link/x", tmp_path / "other/x"):
        with pytest.raises(UserError, match=r"hardware\.program_cache: .* inside the run folder"):
            choose_folder(str(inside), here, on_drive, "cpu")
    with pytest.raises(UserError, match="is a URL"):
        choose_folder("gs://bucket/programs", here, None, "cpu")
    monkeypatch.setattr(program_folder, "host_count", lambda: 2)
    assert choose_folder("auto", on_drive, None, "tpu") == lasting
    assert choose_folder("auto", on_drive, None, "gpu") is None
    with pytest.raises(UserError, match="several hosts"):
        choose_folder(str(tmp_path), here, None, "gpu")


def test_a_saved_runs_files_do_not_choose_the_folder(machine, tmp_path):
    output, chosen = tmp_path / "trained", tmp_path / "chosen"
    with machine("first", folder=None):
        run = runs.train(output, {"training.steps": 1, "hardware.program_cache": str(chosen)})
    assert run._predictor.program_folder.path == chosen
    assert list(chosen.iterdir())
    copy = shutil.copytree(output, tmp_path / "copy")
    assert jaxtrain.load(copy)._predictor.program_folder is None


def splash_key(cell):
    """The cache key of a TPU kernel that is called from a file with this name."""
    stand_in = SimpleNamespace(**vars(GPU) | {"platform": "tpu"})
    devices._use_compilation_cache(stand_in)

    def attend(heads, ids):
        inputs = Inputs(heads, heads, heads, ids, ids)
        return fused._splash(inputs, Settings(True, None, 1.0, 50.0, 0.0), interpret=False)

    heads = jax.ShapeDtypeStruct((1, 128, 2, 64), jnp.bfloat16)
    traced = {"f": jax.jit(attend), "a": (heads, jax.ShapeDtypeStruct((1, 128), jnp.int32))}
    lowered = eval(compile("f.trace(*a).lower(lowering_platforms=('tpu',))", cell, "eval"), traced)
    assert "tpu_custom_call" in lowered.as_text()
    cpu = jax.devices()[0]
    options = jax._src.compiler.get_compile_options(1, 1)
    return jax_cache.get_cache_key(lowered.compiler_ir(), np.array([cpu]), options, cpu.client)


@pytest.mark.core
def test_a_kernels_key_does_not_depend_on_its_caller(machine):
    limit = jax.config.jax_traceback_in_locations_limit
    keys = set()
    try:
        for cell in ("<ipython-input-1>", "<ipython-input-2>"):
            jax.clear_caches()
            with machine("first", folder=None):
                keys.add(splash_key(cell))
    finally:
        jax.config.update("jax_traceback_in_locations_limit", limit)
    assert len(keys) == 1
