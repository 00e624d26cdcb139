"""The paramd package, on real daemons."""

import inspect
import signal
import subprocess
import sys
import textwrap
import threading

import numpy as np
import pytest
import torch

import paramd

SGD = paramd.SGD(lr=1)


def python(code, **options):
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(code)], stdout=subprocess.PIPE, text=True, **options
    )


def test_the_verbs(client):
    client.create("w", np.zeros(3, np.float32), optimizer=SGD)
    client.create_table("items", dim=2, optimizer=SGD, init=paramd.Constant(0))
    ids = np.array([7, 7, 3])
    assert client.push({"w": np.ones(3, np.float32), "items": (ids, np.ones((3, 2)))}) == []
    assert client.pull("items", [3, 7]).tolist() == [[-1, -1], [-2, -2]]
    fresh = client.push_pull({"w": [1, 2, 3], "items": ([3], [[1, 1]])}, lr={"w": 2})
    assert (fresh["w"].tolist(), fresh["items"].tolist()) == ([-3, -5, -7], [[-2, -2]])
    client.assign("items", [[5, 6]], ids=[3])
    client.add({"w": np.ones(3)})
    both = client.pull_all({"w": None, "items": [3]})
    assert (both["w"].tolist(), both["items"].tolist()) == ([-2, -4, -6], [[5, 6]])
    info = client.describe("items")
    assert (info.dim, info.shape, info.step, info.rows, info.dtype) == (2, None, 2, 2, np.float32)
    client.remove("items")
    assert [info.name for info in client.list()] == ["w"]


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "Adadelta", "Adam", "AdamW", "RMSprop"])
def test_optimizers_have_the_arguments_and_defaults_of_torch(name):
    ours = getattr(paramd, name)().arguments
    theirs = list(inspect.signature(getattr(torch.optim, name)).parameters.values())[1:]
    assert list(ours.items()) == [(p.name, p.default) for p in theirs[: len(ours)]]


def layouts():
    values = np.arange(12, dtype=np.float32).reshape(3, 4)
    misaligned = np.frombuffer(bytearray(49), np.float32, 12, 1).reshape(3, 4)
    misaligned[...] = values
    yield from (
        values.copy(),
        np.asfortranarray(values),
        np.repeat(values, 2, 1)[:, ::2],
        misaligned,
    )
    yield from (values[::-1].copy()[::-1], values.astype(">f4"), values.astype(np.float64))
    tensor = torch.from_numpy(values)
    yield from (
        tensor.clone().requires_grad_(),
        tensor.T.contiguous().T,
        tensor.bfloat16(),
        tensor.half(),
    )


@pytest.mark.parametrize("array", list(layouts()))
def test_any_layout_gives_the_right_result(client, array):
    expected = np.arange(12).reshape(3, 4)
    client.create("w", array, optimizer=SGD, dtype=np.float32)
    client.push({"w": array}, lr=2)
    assert client.pull("w", out=array) is array
    assert array.tolist() == (-expected).tolist()


@pytest.mark.parametrize(
    "dtype", [np.int8, np.uint8, np.int16, np.int32, np.uint32, np.int64, np.uint64, ">i8"]
)
def test_ids_of_any_integer_type_and_shape_name_the_same_rows(client, dtype):
    client.create_table("t", dim=3)
    expected = client.pull("t", [1, 2, 100, 2])
    assert np.array_equal(
        client.pull("t", np.array([[1, 100], [2, 2]], dtype).T), expected.reshape(2, 2, 3)
    )
    assert np.array_equal(client.pull("t", torch.tensor([1, 2], dtype=torch.int32)), expected[:2])
    minus_one, highest = client.pull("t", [-1, 2**64 - 1])
    assert np.array_equal(minus_one, highest)
    assert np.array_equal(client.pull("t", np.array([-1], np.int8))[0], highest)
    assert client.pull("t", []).shape == (0, 3)


def test_mistakes_name_their_cause_and_change_nothing(client):
    client.create("w", np.zeros((2, 3), np.float32), optimizer=SGD)
    client.create_all(
        [paramd.Table("t", 2, optimizer=SGD), paramd.Parameter("n", np.zeros(1, np.int32))]
    )
    for call, text in [
        (lambda: client.push({"w": np.ones((3, 2))}), r"shape \[3, 2\].*needs \[2, 3\]"),
        (lambda: client.push({"w": np.full((2, 3), np.nan)}), "must be finite"),
        (lambda: client.push({"w": np.ones((2, 3), complex)}), "complex"),
        (lambda: client.push({"t": np.ones((1, 2))}), "needs ids"),
        (lambda: client.push({"w": np.ones((2, 3))}, lr={"typo": 1}), "lr: .*typo"),
        (lambda: client.push({"w": np.ones((2, 3))}, lr="0.1"), "lr must be a number"),
        (lambda: client.push({"w": np.ones((2, 3))}, record="text"), "record must be bytes"),
        (lambda: client.pull("t", [1.5]), "must be integers"),
        (lambda: client.pull("t", [2**64]), "64 bits"),
        (lambda: client.pull("w", out=np.zeros((2, 3), int)), "cannot hold"),
        (lambda: client.assign("n", [2**40]), "do not fit"),
        (lambda: client.create("x", [1.0], optimizer=paramd.Adam(betas=(1, 0))), "beta1"),
        (lambda: client.create("x", [1.0], optimizer=paramd.Adam(lr=float("nan"))), "finite"),
        (
            lambda: client.create("x", [1.0], optimizer=paramd.Adam(clip=1)),
            "^an argument is mistaken: no such field: 'clip'",
        ),
        (lambda: paramd.Client(rank=-1), "rank"),
    ]:
        with pytest.raises(paramd.InvalidArgumentError, match=text):
            call()
    with pytest.raises(paramd.NotFoundError):
        client.pull("missing")
    with pytest.raises(paramd.AlreadyExistsError, match="shape"):
        client.create("w", np.zeros(6, np.float32), optimizer=SGD)
    assert client.describe("w").version == 0
    client.close()
    with pytest.raises(paramd.FailedPreconditionError, match="closed"):
        client.pull("w")


def test_a_weight_that_its_encoding_cannot_hold_is_an_error_and_not_infinity(client):
    client.create("w", np.float32([65504, 0]), optimizer=SGD)
    with paramd.Client(weight_encoding="float16") as narrow:
        assert narrow.pull("w").tolist() == [65504, 0]
        with pytest.raises(paramd.InvalidArgumentError, match="float16 holds 65504") as refusal:
            narrow.push_pull({"w": [-1000, 1]})
        assert refusal.value.applied
        with pytest.raises(paramd.InvalidArgumentError, match="has the weight 66504"):
            narrow.pull("w")
    assert client.pull("w").tolist() == [66504, -1]


def test_a_name_that_is_created_anew_is_pulled_in_its_new_shape(client):
    with paramd.Client() as other:
        for shape in [(2, 3), (3, 2), (5,)]:
            other.create("w", shape=shape, init=paramd.Constant(1))
            assert client.pull("w").shape == shape
            other.remove("w")


def test_snapshots_state_versions_and_records(client, tmp_path):
    client.create("w", np.zeros(2, np.float32), optimizer=paramd.Adagrad(lr=1))
    client.push({"w": [2, 3]}, record=b"\0first")
    weights, version = client.pull_versioned("w", at_least=1)
    weights[:] = 9
    assert client.pull_versioned("w", out=weights, have=version)[0].tolist() == [9, 9]
    assert client.pull_state("w").tolist() == [-1, -1, 4, 9]
    digest = client.digest()
    assert client.save_snapshot("one").step == 1
    client.copy_snapshot("one", tmp_path / "copy")
    assert paramd.verify_directory(tmp_path / "copy").bytes == client.verify_snapshot("one").bytes
    client.assign_state("w", [1, 2, 3, 4], step=7)
    assert client.set_lr("w", 0.5) == 7
    client.push({"w": [1, 1]}, record=b"second")
    with paramd.Client() as other:
        other.restore_from(tmp_path / "copy")
    with pytest.raises(paramd.RestoredError):
        client.push({"w": [1, 1]})
    assert (client.digest(), client.record("w")) == (digest, b"\0first")
    client.export_weights(tmp_path / "w.safetensors")
    assert client.import_weights(tmp_path / "w.safetensors") == 1
    client.remove_snapshot("one")
    assert client.list_snapshots() == []


def test_asynchronous_calls_run_in_order_and_lose_no_error(client):
    client.create("w", np.zeros(1, np.float32), optimizer=SGD)
    for _ in range(3):
        client.push_async({"w": [1]})
    assert client.push_pull_async({"w": [1]}).result()["w"] == -4
    assert client.pull_async("w").result() == -4
    client.push_async({"w": [np.inf]})
    with pytest.raises(paramd.InvalidArgumentError):
        client.flush()
    client.flush()


def test_a_waiting_call_releases_the_gil(job):
    results = []

    def train(gradient):
        with paramd.Client() as client:
            client.create("w", np.zeros(1, np.float32), optimizer=SGD, mode=paramd.Sync(trainers=3))
            results.append(client.push_pull({"w": [gradient]})["w"].item())

    threads = [threading.Thread(target=train, args=(gradient,)) for gradient in (1, 2, 6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [-3, -3, -3]


def test_ctrl_c_ends_a_wait_and_the_push_is_applied_once(client):
    client.create(
        "w", np.zeros(1, np.float32), optimizer=SGD, mode=paramd.Sync(2, gather_seconds=1e5)
    )
    with python("""
        import signal, paramd
        signal.signal(signal.SIGINT, signal.default_int_handler)
        client = paramd.Client()
        try:
            client.push({"w": [4]})
        except KeyboardInterrupt:
            print("interrupted", flush=True)
        client.flush()
    """) as child:
        while not client.status()[0]["waits"]:
            assert child.poll() is None
        child.send_signal(signal.SIGINT)
        assert child.stdout.readline() == "interrupted\n"
        assert client.push_pull({"w": [2]})["w"] == -3
    assert child.returncode == 0


def test_ctrl_c_ends_a_connect():
    with python("""
        import signal, paramd
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        try:
            paramd.Client("127.0.0.1:1", connect_timeout=1e5)
        except KeyboardInterrupt:
            print("interrupted")
    """) as child:
        assert child.stdout.read() == "interrupted\n"


def test_after_a_fork_the_parent_goes_on_and_the_child_gets_a_clear_error(job):
    with python("""
        import os, sys, numpy as np, paramd
        client = paramd.Client()
        client.create("w", np.zeros(1, "f"), optimizer=paramd.SGD(lr=1), mode=paramd.Sync())
        client.push_async({"w": [1]}).result()
        if os.fork() == 0:
            for call in (lambda: client.push({"w": [1]}), client.digest, client.flush, paramd.Client):
                try:
                    call()
                except paramd.FailedPreconditionError as error:
                    print("forked" in str(error))
            sys.exit(0)
        assert os.wait()[1] == 0
        print(client.push_pull({"w": [1]})["w"], client.status()[0]["trainers"][0]["state"])
    """) as child:
        assert child.stdout.read().split() == ["True"] * 4 + ["[-2.]", "MEMBER"]


def test_pytorch_is_optional_and_every_public_name_has_a_docstring():
    with python("import sys, paramd; print('torch' in sys.modules)") as child:
        assert child.stdout.read() == "False\n"
    public = [getattr(paramd, name) for name in paramd.__all__ if name[0] != "_"]
    methods = [member for name, member in inspect.getmembers(paramd.Client) if name[0] != "_"]
    assert [thing for thing in public + methods if not thing.__doc__] == []
