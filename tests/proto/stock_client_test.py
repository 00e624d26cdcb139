"""The protocol, as a client in another language meets it."""

import json
import random
import re
import subprocess

import grpc
import numpy as np
import pytest
from google.protobuf import text_format
from proto import paramd_pb2 as pb

from stock import StockClient, connect

Code = grpc.StatusCode


def floats(*values):
    return np.array(values, np.float32).tobytes()


def refusal(call, request):
    with pytest.raises(grpc.RpcError) as error:
        call(request)
    return error.value.code(), error.value.details()


def test_creates_pushes_and_pulls_on_three_shards(cluster):
    client = StockClient(cluster.addresses[2])
    start = np.arange(900_000, dtype=np.float32)
    client.create("w", "optimizer { sgd { lr: 1 } }", start)
    client.create(
        "t",
        "dim: 1 optimizer { adagrad { lr: 1 initial_accumulator_value: 16 } } init { constant {} }",
    )
    client.push("w", 2 * start)
    client.push("t", np.array([1, 2, 3, 3], np.float32), [7, 7, 3, 2**64 - 1])
    assert np.array_equal(client.pull("w"), -start)
    np.testing.assert_allclose(
        client.pull("t", [3, 7, 3, 5, 2**64 - 1]).ravel(), [-0.6, -0.6, -0.6, 0, -0.6]
    )

    shard, piece, _ = next(client.pieces(client.describe("w"), None))
    code, details = refusal(client.stubs[shard - 1].Pull, pb.PullRequest(pieces=[piece]))
    assert code == Code.FAILED_PRECONDITION and "this shard does not hold" in details
    code, details = refusal(client.stubs[1].Create, pb.CreateRequest())
    assert code == Code.FAILED_PRECONDITION and cluster.address in details


@pytest.fixture(scope="module")
def stub(one_shard):
    client = StockClient(one_shard.address)
    client.create("w", "shape: 2 init { constant {} } optimizer { sgd { lr: 1 } }")
    client.create("t", "dim: 2 optimizer { sgd { lr: 1 } }")
    client.create("long", "shape: 262145 init { constant {} } optimizer { sgd {} clip_norm: 1 }")
    return client.stubs[0]


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e38])
def test_a_bad_gradient_is_refused_and_its_sender_named(one_shard, stub, bad):
    digest = one_shard.ctl("digest")
    pieces = [pb.Piece(name="t", ids=[1]), pb.Piece(name="w")]
    request = pb.PushRequest(
        caller=pb.Caller(name="worker-9"), pieces=pieces, values=floats(1, 1, 1, bad)
    )
    code, details = refusal(stub.Push, request)
    assert code == Code.INVALID_ARGUMENT
    assert "'worker-9' at ipv4:127.0.0.1:" in details and "gradient of 'w'" in details
    assert details in one_shard.log(0).read_text()
    assert one_shard.ctl("digest") == digest


@pytest.mark.parametrize(
    ("request_text", "elements", "code", "cause"),
    [
        (
            "pieces { name: 'w' }",
            4,
            Code.INVALID_ARGUMENT,
            "carries 16 bytes, and its pieces need 8",
        ),
        ("pieces { name: 'w' } pieces { name: 'x' }", 4, Code.NOT_FOUND, "'x'"),
        ("pieces { name: 'w' } pull { name: 'x' }", 2, Code.NOT_FOUND, "'x'"),
        ("pieces { name: 'w' } pieces { name: 'w' }", 4, Code.INVALID_ARGUMENT, "same block"),
        ("pieces { name: 'w' block: 1 }", 2, Code.INVALID_ARGUMENT, "no block 1"),
        ("pieces { name: 'w' ids: 1 }", 2, Code.INVALID_ARGUMENT, "takes no ids"),
        ("pieces { generation: 5 }", 2, Code.ABORTED, "restored or removed"),
        ("pieces { name: 'long' block: 1 }", 1, Code.INVALID_ARGUMENT, "give the norm"),
        ("pieces { name: 'w' } steps { name: 't' }", 2, Code.INVALID_ARGUMENT, "not in `steps`"),
        ("pieces { name: 'w' } lr: nan", 2, Code.INVALID_ARGUMENT, "lr is nan"),
        ("pieces { name: 'w' } kind: 9", 2, Code.INVALID_ARGUMENT, "no kind of push 9"),
        ("pieces { name: 'w' } trainer: 1", 2, Code.INVALID_ARGUMENT, "sequence"),
        (
            "pieces { name: 'w' } caller { protocol: 2 }",
            2,
            Code.FAILED_PRECONDITION,
            "protocol version 2",
        ),
        ("pieces { name: 'w' } caller { job: '../x' }", 2, Code.INVALID_ARGUMENT, "no job name"),
        ("", 0, Code.INVALID_ARGUMENT, "names no tensor"),
    ],
)
def test_a_bad_push_names_its_cause_and_changes_nothing(
    one_shard, stub, request_text, elements, code, cause
):
    digest = one_shard.ctl("digest")
    request = text_format.Parse(request_text, pb.PushRequest(values=floats(*[1] * elements)))
    actual_code, details = refusal(stub.Push, request)
    assert actual_code == code and cause in details
    assert one_shard.ctl("digest") == digest


def test_sizes_past_the_limits_are_refused(one_shard, stub):
    pull = connect(one_shard.address).unary_unary("/paramd.v1.Paramd/Pull")
    assert "fields" in refusal(pull, b"\x12\x00" * 30_000_000)[1]
    assert refusal(stub.Push, pb.PushRequest(values=bytes(65 << 20)))[0] == Code.RESOURCE_EXHAUSTED
    code, details = refusal(stub.Pull, pb.PullRequest(pieces=[pb.Piece(name="long")] * 65))
    assert code == Code.INVALID_ARGUMENT and "the limit is 64.0 MiB" in details


def test_malformed_and_mutated_messages_get_a_status(one_shard, stub):
    channel = connect(one_shard.address)
    push = channel.unary_unary("/paramd.v1.Paramd/Push")
    assert refusal(push, b"\xff\xff") == (
        Code.INVALID_ARGUMENT,
        "the request is not a well-formed paramd.v1.PushRequest",
    )
    exchange = channel.stream_stream("/paramd.v1.Paramd/Exchange")
    assert "well-formed" in refusal(lambda data: list(exchange(iter([data]))), b"\xff\xff")[1]

    text = "trainer: 3 sequence: 1 steps { name: 't' } pieces { name: 't' ids: [1, 1] reply: true } pull { name: 'w' }"
    valid = text_format.Parse(text, pb.PushRequest(values=floats(1, 2, 3, 4))).SerializeToString()
    generator, codes = random.Random(0), set()
    for _ in range(2000):
        mutated = bytearray(valid)
        for _ in range(generator.randint(1, 3)):
            mutated[generator.randrange(len(mutated))] = generator.randrange(128)
        codes.add(push.future(bytes(mutated)).code())
    assert {
        Code.OK,
        Code.INVALID_ARGUMENT,
        Code.NOT_FOUND,
    } <= codes and Code.UNAVAILABLE not in codes
    assert len(stub.Describe(pb.DescribeRequest()).tensors) == 3


def grpcurl(address, *arguments):
    command = ["grpcurl", "-plaintext", address, *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def test_health_and_reflection(one_shard):
    watch = connect(one_shard.address).unary_stream("/grpc.health.v1.Health/Watch")
    assert b"\x08\x01" in watch(b"", timeout=60)  # status: SERVING
    assert json.loads(grpcurl(one_shard.address, "paramd.v1.Paramd/GetCluster"))["protocol"] == 1
    assert {"paramd.v1.Paramd", "paramd.v1.Admin"} <= set(
        grpcurl(one_shard.address, "list").split()
    )


@pytest.mark.parametrize("service", ["Paramd", "Admin", "Peering"])
def test_every_method_is_served_with_its_request_type(one_shard, service):
    description = grpcurl(one_shard.address, "describe", f"paramd.v1.{service}")
    methods = re.findall(r"rpc (\w+) \( (?:stream )?\.(\S+) \)", description)
    assert methods
    for name, request in methods:
        call = connect(one_shard.address).unary_unary(f"/paramd.v1.{service}/{name}")
        assert refusal(call, b"\xff") == (
            Code.INVALID_ARGUMENT,
            f"the request is not a well-formed {request}",
        )
