"""Deleting, scanning and loading rows, altering tensors, and importing a model of several files."""

import concurrent.futures
import json
import time

import numpy as np
import pytest
import safetensors.numpy
import torch

import counting
import paramd
from pool import eventually

ZERO = paramd.Constant(0)


def stored(client, name, **options):
    """The rows of a scan by id, of which none may come twice."""
    pairs = [
        pair
        for ids, rows in client.scan(name, **options)
        for pair in zip(ids.tolist(), rows.tolist(), strict=True)
    ]
    assert len(dict(pairs)) == len(pairs)
    return dict(pairs)


@pytest.mark.parametrize("transport", ["auto", "tcp", "grpc"])
def test_a_deleted_row_is_as_if_it_had_never_been_written(job, transport):
    client = paramd.Client(transport=transport, weight_encoding="bfloat16")
    client.create_table("t", 2, optimizer=paramd.Adagrad(lr=0.3))
    ids = np.arange(-5, 200_000)
    unseen = client.pull_state("t", ids)
    client.push({"t": (ids, np.ones((len(ids), 2)))})
    trained = client.pull_state("t", ids)
    client.delete("t", np.tile(ids[::2], 2))
    client.delete("t", [])
    kept = np.arange(len(ids)) % 2 == 1
    assert np.array_equal(client.contains("t", ids), kept)
    assert client.contains("t", [[-5, -4], [-4, 10**9]]).tolist() == [[False, True], [True, False]]
    assert np.array_equal(client.pull_state("t", ids), np.where(kept[:, None], trained, unseen))
    assert np.array_equal(np.isnan(client.pull("t", ids, missing=np.nan)).all(axis=1), ~kept)
    assert stored(client, "t") == dict(
        zip(ids[kept].tolist(), trained[kept, :2].tolist(), strict=True)
    )
    info = client.describe("t")
    assert (info.rows, info.step) == (kept.sum(), 1)


def test_a_delete_also_forgets_the_count_for_admission(client):
    client.create_table("t", 1, optimizer=paramd.SGD(lr=1), init=ZERO, admit_after=2)
    client.push({"t": ([1, 2], np.ones((2, 1)))})
    assert stored(client, "t") == {}
    client.delete("t", [1])
    client.push({"t": ([1, 2], np.ones((2, 1)))})
    assert stored(client, "t") == {2: [-1]}


def test_a_scan_gives_each_lasting_row_once_while_others_come_and_go(client):
    client.create_table("t", 1, dtype=np.int64)
    lasting = np.arange(3000)
    client.assign("t", lasting[:, None], ids=lasting)
    seen, passing = [], np.arange(0)
    for batch, (ids, rows) in enumerate(client.scan("t", batch_rows=200), start=1):
        assert np.array_equal(ids, rows[:, 0])
        seen += ids[ids < 3000].tolist()
        client.delete("t", passing)
        passing = np.arange(batch % 3 * 4000) + batch * 10_000
        client.assign("t", passing[:, None], ids=passing)
    assert batch > 10 and sorted(seen) == lasting.tolist()


def test_a_scan_with_state_ends_if_the_table_gets_other_state(client):
    client.create_table("t", 1, optimizer=paramd.SGD(momentum=0.5))
    client.assign("t", np.ones((2000, 1)), ids=range(2000))
    batches = client.scan("t", with_state=True, batch_rows=100)
    next(batches)
    client.alter("t", optimizer=paramd.SGD(momentum=0.9))
    next(batches)
    client.alter("t", optimizer=paramd.Adagrad())
    with pytest.raises(paramd.RestoredError, match="other optimizer state"):
        next(batches)


def test_a_scan_goes_on_through_alterations_and_ends_at_a_restore(client):
    client.create_table("t", 1, optimizer=paramd.SGD())
    client.assign("t", np.ones((2000, 1)), ids=range(2000))
    client.save_snapshot("s")

    def alter():
        with paramd.Client() as other:
            for turn in range(30):
                other.alter("t", optimizer=paramd.SGD(momentum=turn % 2 / 2))

    with concurrent.futures.ThreadPoolExecutor() as threads:
        altered = threads.submit(alter)
        while not altered.done():
            assert len(stored(client, "t", batch_rows=100)) == 2000
        altered.result()
    batches = client.scan("t", batch_rows=100)
    next(batches)
    client.restore("s")
    with pytest.raises(paramd.RestoredError, match="restored during the scan"):
        next(batches)


@pytest.mark.parametrize(
    ("rule", "options"),
    [
        ("SGD", {"momentum": 0.9}),
        ("Adagrad", {}),
        ("Adadelta", {}),
        ("Adam", {"amsgrad": True}),
        ("RMSprop", {"momentum": 0.5, "centered": True}),
    ],
)
def test_a_table_takes_over_from_torch_optim_with_its_state(client, rule, options):
    torch.manual_seed(0)
    weight = torch.nn.Parameter(torch.randn(50, 3))
    oracle = getattr(torch.optim, rule)([weight], lr=0.1, **options)
    client.create_table("t", 3, optimizer=getattr(paramd, rule)(lr=0.1, **options))
    names, ids = client.state_names("t"), range(50)

    def step():
        weight.grad = torch.randn(50, 3)
        oracle.step()
        return torch.cat([weight.detach(), *(oracle.state[weight][name] for name in names)], dim=1)

    client.assign_state("t", [step() for _ in range(3)][-1], 3, ids=ids)
    expected = step()
    client.push({"t": (ids, weight.grad)})
    assert set(names) == oracle.state[weight].keys() - {"step"}
    np.testing.assert_allclose(client.pull_state("t", ids), expected, rtol=1e-4, atol=1e-6)
    assert client.describe("t").step == 4


class Model:
    """A table under SGD at a rate of 1. A row is its weight, its momentum, and when it was written."""

    def __init__(self):
        self.rows, self.step, self.momentum, self.expiry = {}, 0, 0, 0

    def row(self, id_):
        return self.rows.get(id_, (0, 0, 0))

    def push(self, ids, values):
        self.step += 1
        for id_ in set(ids):
            gradient = sum(v for i, v in zip(ids, values, strict=True) if i == id_)
            change = gradient + self.momentum * self.row(id_)[1]
            self.rows[id_] = (self.row(id_)[0] - change, change * bool(self.momentum), self.step)

    def alter(self, momentum, expiry):
        self.rows = {
            id_: (weight, buffer * bool(momentum), written if self.expiry else self.step)
            for id_, (weight, buffer, written) in self.rows.items()
        }
        self.momentum, self.expiry = momentum, expiry

    def expire(self):
        if self.expiry:
            self.rows = {i: row for i, row in self.rows.items() if self.step - row[2] < self.expiry}


@pytest.mark.parametrize("seed", range(3))
def test_random_verbs_agree_with_a_dict(client, seed):
    random = np.random.default_rng(seed)
    client.create_table("t", 1, optimizer=paramd.SGD(lr=1), init=ZERO, dtype=np.float64)
    model, other, saved = Model(), paramd.Client(), None
    verbs = ["push"] * 4 + ["assign", "delete", "load", "alter", "save", "restore"]
    for turn in range(120):
        verb, actor = random.choice(verbs), (client, other)[random.integers(2)]
        ids, values = random.integers(40, size=8).tolist(), random.integers(9, size=(8, 2)) * 1.0
        if verb == "push":
            actor.push({"t": (ids, values[:, :1])})
            model.push(ids, values[:, 0])
        elif verb == "assign":
            actor.assign("t", values[:, :1], ids=ids)
            for id_, (weight, _) in zip(ids, values, strict=True):
                model.rows[id_] = (weight, model.row(id_)[1], model.step)
        elif verb == "delete":
            actor.delete("t", ids)
            model.rows = {id_: row for id_, row in model.rows.items() if id_ not in ids}
        elif verb == "load":
            model.step = max(model.step + int(random.integers(-3, 3)), 1)
            actor.assign_state("t", values[:, : 1 + bool(model.momentum)], model.step, ids=ids)
            for id_, (weight, buffer) in zip(ids, values, strict=True):
                model.rows[id_] = (weight, buffer * bool(model.momentum), model.step)
        elif verb == "alter":
            model.alter(float(random.choice([0, 0.25, 0.5])), int(random.choice([0, 2, 5])))
            optimizer = paramd.SGD(lr=1, momentum=model.momentum)
            actor.alter("t", optimizer=optimizer, expire_after=model.expiry)
        elif verb == "save":
            actor.save_snapshot("s", replace=True)
            saved = vars(model) | {"rows": dict(model.rows)}
        elif saved:
            actor.restore("s")
            vars(model).update(saved | {"rows": dict(saved["rows"])})
            for trainer in (client, other):
                trainer.pull("t", [0])
        model.expire()
        expected = {id_: list(row[: 1 + bool(model.momentum)]) for id_, row in model.rows.items()}
        reader = (client, other)[random.integers(2)]
        states = reader.pull_state("t", list(expected)).tolist()
        assert states == list(expected.values()), (turn, verb)
        assert stored(reader, "t", with_state=True) == expected, (turn, verb)
        assert reader.contains("t", range(40)).tolist() == [id_ in expected for id_ in range(40)]


def test_a_new_optimizer_keeps_the_weights_and_the_state_that_both_have(client):
    gradient = np.random.default_rng(0).normal(size=700_000).astype(np.float32)
    client.create("w", gradient, optimizer=paramd.Adam())
    client.push({"w": gradient})
    before = client.pull_state("w").reshape(3, -1)
    client.alter("w", optimizer=paramd.AdamW(amsgrad=True))
    after = client.pull_state("w").reshape(4, -1)
    assert np.array_equal(after[:3], before) and not after[3].any()
    client.alter("w", optimizer=paramd.SGD(lr=0.5))
    client.push({"w": gradient})
    assert np.array_equal(client.pull_state("w"), before[0] - gradient / 2)
    assert client.describe("w").step == 2


def test_a_restore_brings_back_the_step_count_and_the_layout_of_the_state(client):
    client.create("w", [1.0], optimizer=paramd.Adagrad())
    client.save_snapshot("start")
    client.alter("w", optimizer=paramd.Adam())
    other = paramd.Client()
    other.assign_state("w", [2.0, 3.0, 4.0], 50)
    client.restore("start")
    assert other.state_names("w") == ["sum"] and other.pull_state("w").tolist() == [1, 0]
    assert other.describe("w").step == 0


def test_a_second_definition_is_refused_until_the_tensor_is_altered(client):
    client.create_table("t", 1, optimizer=paramd.SGD(), init=ZERO)
    client.assign("t", [[5]], ids=[1])
    changes = {"optimizer": paramd.Adam(), "init": paramd.Constant(2), "mode": paramd.Sync(1)}
    with pytest.raises(paramd.AlreadyExistsError, match="use alter"):
        client.create_table("t", 1, **changes)
    client.alter("t", **changes)
    client.create_table("t", 1, **changes)
    assert client.pull("t", [1, 2]).tolist() == [[5], [2]]


def test_trainers_lose_and_double_nothing_while_their_tensors_are_altered(three_shards, job):
    # Each leaves a step at exactly minus the gradient, and stores its rows in another way.
    changes = [
        {"mode": paramd.Sync(1, reduction="sum")},
        {"optimizer": paramd.SGD(lr=1, momentum=1e-30)},
        {"mode": paramd.Bounded(2)},
        {"optimizer": paramd.SGD(lr=1)},
        {"mode": paramd.Mode()},
    ]
    with counting.Trainers(three_shards.address) as trainers:
        for change in changes:
            for name in ("w", "t"):
                trainers.client.alter(name, **change)
            trainers.await_steps()
        trainers.client.alter("t", expire_after=10**6)
        trainers.await_steps()


def test_an_alteration_gets_in_between_rounds_that_always_wait_for_a_slow_trainer(job):
    client = paramd.Client(timeout=20)
    client.create("w", [0.0], optimizer=paramd.SGD(lr=1), mode=paramd.Sync(2, reduction="sum"))
    going = True

    def train(rank):
        with paramd.Client(rank=rank) as trainer:
            pushes = 0
            while going:
                trainer.push({"w": [1.0]})
                pushes += 1
                time.sleep(0.1 if rank else 0.03)
            return pushes

    with concurrent.futures.ThreadPoolExecutor() as threads:
        results = [threads.submit(train, rank) for rank in range(2)]
        try:
            eventually(lambda: client.describe("w").step > 1)
            client.alter("w", optimizer=paramd.SGD(lr=1, momentum=1e-30))
            step = client.describe("w").step
            eventually(lambda: client.describe("w").step > step + 1)
        finally:
            going = False
    assert client.pull("w") == -sum(result.result() for result in results)


def test_a_snapshot_replaces_its_namesake_only_when_asked_to(client):
    client.create("w", [1.0])
    client.save_snapshot("best")
    client.assign("w", [2.0])
    with pytest.raises(paramd.AlreadyExistsError, match="replace"):
        client.save_snapshot("best")
    client.save_snapshot("best", replace=True)
    client.assign("w", [3.0])
    client.restore("best")
    assert [snapshot.name for snapshot in client.list_snapshots()] == ["best"]
    assert client.pull("w") == 2


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda c: c.delete("w", [1]), "dense parameter"),
        (lambda c: c.contains("w", [1]), "dense parameter"),
        (lambda c: list(c.scan("w")), "dense parameter"),
        (lambda c: c.pull("w", missing=0), "dense parameter"),
        (lambda c: c.delete("t", [1.5]), "integer"),
        (lambda c: c.delete("absent", [1]), "absent"),
        (lambda c: c.scan("t", batch_rows=0), "batch_rows"),
        (lambda c: c.pull("t", missing=0), "needs ids"),
        (lambda c: c.pull("t", [1], missing=1e39), "float32 cannot hold"),
        (lambda c: c.pull_state("t"), "needs ids"),
        (lambda c: c.assign_state("t", [[1, 2]], 1, ids=[1]), r"needs \[1, 4\]"),
        (lambda c: c.assign_state("t", [[1, 2, 3, 4]], -1, ids=[1]), "step"),
        (lambda c: c.assign_state("w", [1.0], 1, ids=[1]), "dense parameter"),
        (lambda c: c.alter("w", expire_after=3), "table"),
        (lambda c: c.alter("w", init=ZERO), "dense parameter"),
        (lambda c: c.alter("t", expire_after=-1), "expire_after"),
        (lambda c: c.alter("t", optimizer=paramd.SGD(lr=-1)), "lr"),
        (lambda c: c.alter("absent", optimizer=paramd.SGD()), "absent"),
    ],
)
def test_bad_input_is_refused_by_name_and_changes_nothing(client, call, cause):
    client.create("w", [1.0], optimizer=paramd.SGD())
    client.create_table("t", 2, optimizer=paramd.Adagrad())
    client.assign("t", [[1, 2]], ids=[1])
    digest = client.digest()
    with pytest.raises(paramd.Error, match=cause):
        call(client)
    assert client.digest() == digest


@pytest.fixture
def model(tmp_path):
    """Two files and an index, as transformers writes them. A table's ids are apart from its rows."""
    files = {
        "model-00001-of-00002.safetensors": {"a": np.eye(2, dtype="f2"), "t.ids": np.array([9, 4])},
        "model-00002-of-00002.safetensors": {"b": np.arange(3.0), "t": np.eye(2, dtype="f4")},
    }
    for name, tensors in files.items():
        safetensors.numpy.save_file(tensors, tmp_path / name, {"format": "pt"})
    weight_map = {tensor: name for name in files for tensor in files[name]}
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"metadata": {"total_size": 64}, "weight_map": weight_map}))
    return index


@pytest.mark.parametrize("by_directory", [False, True])
def test_a_model_of_several_files_is_imported_and_trains(client, model, by_directory):
    assert client.import_weights(model.parent if by_directory else model, paramd.SGD(lr=1)) == 3
    assert client.pull("a").tolist() == [[1, 0], [0, 1]]
    assert stored(client, "t") == {9: [1, 0], 4: [0, 1]}
    assert client.push_pull({"b": np.ones(3)})["b"].tolist() == [-1, 0, 1]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"b":', '"c":', "lacks 'c'"),
        ("00002-of", "00003-of", "model-00003-of-00002"),
        ("model-00002", "../model-00002", "own directory"),
        ("weight_map", "weights", "weight_map"),
        ("}}", "}", "not valid JSON"),
    ],
)
def test_a_wrong_index_imports_nothing(client, model, old, new, cause):
    model.write_text(model.read_text().replace(old, new))
    with pytest.raises(paramd.Error, match=cause):
        client.import_weights(model)
    assert client.list() == []
