import asyncio
import os
import shutil
import socket
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxtrain.checkpoints.store import CheckpointStore
from jaxtrain.errors import JaxtrainError
from jaxtrain.hardware import transfers
from tests.checkpoints.faults import damage, full_disk, largest_file
from tests.checkpoints.runs import open_run, save, steps_in, tree


@pytest.fixture(params=["at once", "in pieces"])
def either_way(request, monkeypatch):
    if request.param == "in pieces":
        monkeypatch.setattr(transfers, "COPY_BYTES", 0)
        monkeypatch.setattr(transfers, "PIECE_BYTES", 100)


@pytest.fixture
def open_store(tmp_path):
    stores = []

    def open_store(keep=2, **options):
        stores.append(CheckpointStore(tmp_path / "checkpoints", keep, **options))
        return stores[-1]

    yield open_store
    for store in stores:
        store.close()


def sharding_for(array, devices):
    mesh = Mesh(np.array(jax.devices()[:devices]), ("data",))
    return NamedSharding(mesh, PartitionSpec("data") if array.ndim == 2 else PartitionSpec())


def abstract(arrays, devices):
    return jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding_for(a, devices)), arrays
    )


def placed(arrays, devices):
    return jax.tree.map(lambda a: jax.device_put(a, sharding_for(a, devices)), arrays)


def example_state():
    random = np.random.default_rng(0)
    return {
        "params": {
            "layers/0/kernel": random.random((16, 4), np.float32),
            "layers/0": random.random(3).astype(jnp.bfloat16),
            "layers/0/0": np.zeros(3, np.float32),
            "layers.0": np.array([np.nan, np.inf], np.float32),
            "layers/[0:3]/bias": random.random((3, 2, 8), np.float32),
            "layers+0": np.array([True, False]),
            "tête/nothing": np.zeros(0, np.float32),
        },
        "optimizer": {"0/count": np.array(7, np.int32), "key": np.array([1, 2], np.uint32)},
        "rest": {},
    }


def assert_same(restored, expected, like):
    assert jax.tree.structure(restored) == jax.tree.structure(expected)
    for got, want, shape in zip(*map(jax.tree.leaves, (restored, expected, like)), strict=True):
        assert (got.dtype, got.shape, got.sharding) == (want.dtype, want.shape, shape.sharding)
        assert np.asarray(got).tobytes() == want.tobytes()


@pytest.mark.core
@pytest.mark.parametrize("folder", ["layers/[0:9]", "head"])
def test_many_arrays_take_no_more_files_than_one(open_store, tmp_path, folder):
    store = open_store()
    for step, stacks in enumerate((1, 20)):
        shape = (9, 64, 8)
        params = {f"{folder}/{n}": np.full(shape, n, np.float32) for n in range(stacks)}
        store.save(step, jax.device_put({"params": params, "rest": {}}), {}, None)
        store.wait()
    few, many = (len(tree(tmp_path / "checkpoints" / step)) for step in "01")
    assert few == many


@pytest.mark.core
@pytest.mark.usefixtures("either_way")
def test_saved_on_eight_devices_restores_on_any_number(open_store, tmp_path, capfd, caplog):
    state, saved = example_state(), []
    store = open_store(on_saved=lambda: saved.append(steps_in(tmp_path)))
    progress = {"best": float("inf"), "losses": [0.1]}
    store.save(5, placed(state, 8), progress, None)
    progress["losses"].append("changed after the save")
    store.wait()
    assert saved == [[5]] and store.last_save_seconds > 0
    assert len(tree(tmp_path)) <= (15 if transfers.COPY_BYTES else 40)

    store = open_store()
    assert store.newest().progress == {"best": float("inf"), "losses": [0.1]}
    for devices in (1, 2, 8):
        assert_same(store.restore(5, abstract(state, devices)), state, abstract(state, devices))
    for part in ("params", "rest"):
        like = abstract({part: state[part]}, 2)
        assert_same(store.restore(5, like), {part: state[part]}, like)
    assert capfd.readouterr() == ("", "") and not caplog.records


@pytest.mark.core
@pytest.mark.usefixtures("either_way")
def test_a_checkpoint_is_a_few_files(open_store, tmp_path):
    store, counts = open_store(), []
    for step in range(3):
        store.save(step, placed(example_state(), 8), {}, None)
        store.wait()
        files = [Path(name) for name in tree(tmp_path / "checkpoints" / str(step))]
        assert sum(file.parent.name != "d" for file in files) <= 6
        counts.append(len(files))
    # TensorStore writes a file under d/ for each batch of writes; a busy machine has more.
    assert 0 < min(counts) <= (15 if transfers.COPY_BYTES else 40)


@pytest.mark.core
def test_each_piece_of_a_large_state_adds_one_file(open_store, tmp_path, monkeypatch):
    state = {f"w{number}": np.full((8, 64), number, np.float32) for number in range(24)}
    monkeypatch.setattr(transfers, "COPY_BYTES", 0)
    store, counts = open_store(), {}
    for pieces in (1, 2, 4):
        monkeypatch.setattr(transfers, "PIECE_BYTES", state["w0"].nbytes * len(state) // pieces)
        store.save(pieces, placed(state, 8), {}, None)
        store.wait()
        counts[pieces] = len(tree(tmp_path / "checkpoints" / str(pieces)))
        assert_same(store.restore(pieces, abstract(state, 2)), state, abstract(state, 2))
    assert counts[1] <= 8
    assert (counts[2], counts[4]) == (counts[1] + 1, counts[1] + 3)


@pytest.mark.core
@pytest.mark.parametrize("is_large", [False, True])
def test_from_a_gpu_orbax_pins_nothing_and_takes_a_large_state_in_pieces(
    open_store, monkeypatch, is_large
):
    from orbax.checkpoint._src.serialization import replica_slices

    transfer, calls = replica_slices.transfer_arrays_to_host, []

    def spy(arrays, *others, enable_pinned_host_transfer, **options):
        is_ours = any(array is leaf for array in arrays for leaf in state.values())
        calls.append((sum(a.nbytes for a in arrays), enable_pinned_host_transfer, is_ours))
        return transfer(arrays, *others, **options)

    monkeypatch.setattr(replica_slices, "transfer_arrays_to_host", spy)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(transfers, "COPY_BYTES", 3000 if is_large else 4000)
    monkeypatch.setattr(transfers, "PIECE_BYTES", 1000)
    state = placed({f"w{index}": np.ones(100, np.float32) for index in range(10)}, 1)
    (store := open_store()).save(1, state, {}, None)
    store.wait()
    # JAX would keep the host's copy on the state's own arrays, so a large one's are not read.
    assert calls == ([(800, False, False)] * 5 if is_large else [(4000, False, True)])


@pytest.mark.core
def test_restore_leaves_one_copy_on_the_devices(open_store):
    state = {"params": {"w": np.ones((808, 101), np.float32)}}
    store = open_store()
    store.save(1, placed(state, 8), {}, None)
    store.wait()

    def live_bytes():  # By buffer, since an array and its shards may each be listed.
        arrays = [array for array in jax.live_arrays() if array.dtype == np.float32]
        shards = [shard.data for array in arrays for shard in array.addressable_shards]
        return sum({shard.unsafe_buffer_pointer(): shard.nbytes for shard in shards}.values())

    before = live_bytes()
    restored = store.restore(1, abstract(state, 4))
    assert live_bytes() - before <= 808 * 101 * 4
    assert {s.data.shape for s in restored["params"]["w"].addressable_shards} == {(202, 101)}


@pytest.mark.core
@pytest.mark.usefixtures("either_way")
def test_arrays_may_be_donated_as_soon_as_save_returns(open_store):
    step = jax.jit(lambda x: x + 1, donate_argnums=0)
    x = step(jnp.zeros(2**21))
    store = open_store()
    store.save(1, {"params": {"x": x}}, {}, None)
    for _ in range(20):
        x = step(x)
    restored = store.restore(1, abstract({"params": {"x": x}}, 1))
    assert (np.asarray(restored["params"]["x"]) == 1).all()


@pytest.mark.core
@pytest.mark.parametrize("wrong", [{"a/w": np.zeros(3, np.float32)}, {"b": np.zeros(3)}])
def test_a_checkpoint_of_another_model_is_refused(open_store, wrong):
    save(store := open_store(), 1)
    with pytest.raises(JaxtrainError, match="does not fit this model"):
        store.restore(1, abstract({"params": wrong}, 1))


def test_the_best_and_the_latest_both_survive(open_store, tmp_path):
    store = open_store(keep=1)
    for step in (1, 2, 3, 4):
        save(store, step, best=1)
    assert steps_in(tmp_path) == [1, 4]


def test_a_fallback_checkpoint_keeps_its_own_best(open_store, tmp_path):
    store = open_store(keep=2)
    for step, best in [(1, 1), (2, 1), (3, 1), (4, 4)]:
        save(store, step, best)
    assert steps_in(tmp_path) == [1, 3, 4]
    save(store, 5, best=4)
    assert steps_in(tmp_path) == [4, 5]


@pytest.mark.parametrize("how", ["missing", "empty", "altered"])
def test_damage_to_any_file_falls_back_and_the_step_saves_again(open_store, tmp_path, caplog, how):
    store = open_store()
    save(store, 1)
    save(store, 2)
    newest = tmp_path / "checkpoints" / "2"
    for name, data in tree(newest).items():
        damage(newest / name, how)
        caplog.clear()
        store = open_store()
        assert store.newest().step == 1
        assert "step 2 is damaged" in caplog.text
        (newest / name).write_bytes(data)
    damage(largest_file(newest), how)
    save(store, 2)
    assert store.newest().step == open_store().newest().step == 2
    assert steps_in(tmp_path) == [1, 2]


def test_a_step_saved_again_restores_its_new_arrays(open_store):
    store = open_store()
    for value in (1, 2):
        state = {"params": {"x": np.full(3, value, np.int32)}}
        store.save(1, placed(state, 1), {"value": value}, None)
        assert_same(store.restore(1, abstract(state, 1)), state, abstract(state, 1))
        assert store.newest().progress == {"value": value}


def test_a_damaged_checkpoint_does_not_count_as_kept(open_store, tmp_path):
    store = open_store()
    save(store, 10)
    save(store, 20)
    damage(largest_file(tmp_path / "checkpoints" / "20"), "altered")
    (store := open_store()).newest()
    save(store, 15)
    assert steps_in(tmp_path) == [10, 15]


def test_when_every_checkpoint_is_damaged_nothing_is_overwritten(open_store, tmp_path):
    store = open_store()
    for step in (1, 2):
        save(store, step)
        damage(largest_file(tmp_path / "checkpoints" / str(step)), "altered")
    before = tree(tmp_path)
    with pytest.raises(JaxtrainError, match=r"Every checkpoint .* is damaged"):
        open_store().newest()
    assert tree(tmp_path) == before


def test_an_unfinished_first_save_is_no_checkpoint(open_store, tmp_path):
    save(open_store(), 1)
    (tmp_path / "checkpoints" / "1").rename(tmp_path / "checkpoints" / ".1.unfinished-1")
    (tmp_path / ".jaxtrain").touch()
    assert open_store().newest() is None
    open_run(tmp_path).close()
    assert tree(tmp_path) == {}


@pytest.mark.core
@pytest.mark.parametrize("largest_bytes", [10, 100_000])
@pytest.mark.usefixtures("either_way")
def test_a_full_disk_is_reported_and_spares_the_last_one(open_store, tmp_path, largest_bytes):
    save(store := open_store(keep=1), 1)
    with pytest.raises(JaxtrainError, match="Could not save step 2"), full_disk(largest_bytes):
        save(store, 2, size=100_000)
    assert steps_in(tmp_path) == [1] and store.newest().step == 1
    save(store, 2)
    assert steps_in(tmp_path) == [2]


@pytest.mark.core
@pytest.mark.usefixtures("either_way")
def test_many_saves_in_an_event_loop_to_a_relative_accented_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = Path("mes données [été] 100%")

    async def notebook_cell():
        with closing(CheckpointStore(folder / "checkpoints", 10)) as store:
            for step in range(6):
                store.save(step, {"params": {"x": jnp.asarray(step)}}, {}, None)
            return store.restore(5, abstract({"params": {"x": np.int32(0)}}, 1))

    assert asyncio.run(notebook_cell())["params"]["x"] == 5
    assert steps_in(tmp_path / folder) == list(range(6))


def test_a_moved_checkpoint_restores(open_store, tmp_path):
    state = example_state()
    with closing(CheckpointStore(tmp_path / "elsewhere", 1)) as store:
        store.save(3, placed(state, 2), {}, None)
    shutil.move(tmp_path / "elsewhere", tmp_path / "checkpoints")
    assert_same(open_store().restore(3, abstract(state, 1)), state, abstract(state, 1))


HOST = """
import sys
from pathlib import Path
import jax, numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

folder, address, host = sys.argv[1:]
jax.distributed.initialize(
    address, 2, int(host), cluster_detection_method="deactivate", coordinator_bind_address=address
)
from jaxtrain.checkpoints.store import CheckpointStore
from jaxtrain.hardware import transfers

sharding = NamedSharding(Mesh(np.array(jax.devices()), ("data",)), P("data"))
store = CheckpointStore(Path(folder), 1)
assert store.newest() is None
for step in (1, 2, 3):
    if step == 3:  # As a large state is written.
        transfers.COPY_BYTES = 0
    whole = np.arange(8, dtype=np.float32) * step
    array = jax.make_array_from_callback((8,), sharding, whole.__getitem__)
    store.save(step, {"params": {"a/w": array}}, {}, 1)
like = {"params": {"a/w": jax.ShapeDtypeStruct((8,), np.float32, sharding=sharding)}}
for step in (1, 3):
    for shard in store.restore(step, like)["params"]["a/w"].addressable_shards:
        assert (np.asarray(shard.data) == np.arange(8)[shard.index] * step).all()
store.close()
"""


@pytest.mark.slow
def test_two_hosts_save_what_one_restores(open_store, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "-c", HOST, tmp_path / "checkpoints", address]
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    environment |= {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    hosts = [subprocess.Popen([*command, host], env=environment) for host in "01"]
    try:
        assert [host.wait(180) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()
    assert steps_in(tmp_path) == [1, 3]
    for step in (1, 3):
        state = {"params": {"a/w": np.arange(8, dtype=np.float32) * step}}
        assert_same(open_store().restore(step, abstract(state, 1)), state, abstract(state, 1))
