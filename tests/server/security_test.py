"""TLS, tokens and roles, on real daemons."""

import json
import os
import re
import shutil
import subprocess

import grpc
import numpy as np
import pytest
from google.protobuf import message_factory
from proto import admin_pb2, paramd_pb2, peer_pb2

import paramd
from local_cluster import LocalCluster, free_ports
from pool import eventually

ROLES = ["reader", "trainer", "operator"]
NEEDS = {
    "reader": "GetCluster Describe Pull Scan OpenPipe GetStatus ListSnapshots ReadPart Exchange",
    "trainer": "Create Alter Push Reserve Heartbeat ClaimEdits Attend Digest SaveSnapshot",
    "operator": "Remove Set VerifySnapshot RemoveSnapshot Restore WritePart",
    "operator of all jobs": "Resize",
    "shard": "Call",
}
REFUSED = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED)


def make_credentials(directory, *arguments):
    subprocess.run(
        ["paramctl", "credentials", directory, "--jobs=ads,feed", *arguments],
        check=True,
        capture_output=True,
    )
    return directory


@pytest.fixture
def keys(tmp_path, monkeypatch):
    monkeypatch.setenv("PARAMD_CREDENTIALS", str(tmp_path / "keys/operator"))
    return make_credentials(tmp_path / "keys")


@pytest.fixture
def secure(tmp_path, keys):
    flags = [f"--credentials={keys}/shard", "--mutual-tls", "--log-level=debug"]
    with LocalCluster(tmp_path / "cluster", 2, flags) as cluster:
        yield cluster


def connect(cluster, credentials, **options):
    return paramd.Client(
        cluster.address, credentials=credentials, **{"job": "ads", "connect_timeout": 1} | options
    )


def create(client):
    client.create_table("t", 1, optimizer=paramd.SGD(lr=1), init=paramd.Constant(0))


def push(client):
    client.push({"t": (range(8), np.ones((8, 1)))})


def fails(action, *arguments):
    try:
        action(*arguments)
    except paramd.Error:
        return True
    return False


def test_every_call_against_every_role(secure, keys):
    files = [(keys / "operator" / name).read_bytes() for name in ("ca.crt", "tls.key", "tls.crt")]
    channel = grpc.secure_channel(secure.address, grpc.ssl_channel_credentials(*files))
    holders = {f"ads-{role}": ROLES[: i + 1] for i, role in enumerate(ROLES)}
    holders |= {
        "operator": [*ROLES, "operator of all jobs"],
        "monitor": ["reader"],
        "shard": ["shard"],
        "feed-operator": [],
    }
    tokens = {name: (keys / name / "token").read_text().strip() for name in holders}
    services = [
        s
        for file in (paramd_pb2, admin_pb2, peer_pb2)
        for s in file.DESCRIPTOR.services_by_name.values()
    ]

    def code(method, token, **fields):
        request = message_factory.GetMessageClass(method.input_type)(**fields)
        path = f"/{method.containing_service.full_name}/{method.name}"
        try:
            list(
                channel.stream_stream(path)(
                    iter([request.SerializeToString()]),
                    metadata=[("authorization", f"Bearer {token}")] if token else [],
                )
            )
        except grpc.RpcError as error:
            return error.code()

    caller = {"caller": {"job": "ads"}}
    for method in (method for service in services for method in service.methods):
        (needed,) = (role for role, names in NEEDS.items() if method.name in names.split())
        cases = {
            "Call": [(needed, {})],
            "Exchange": [("reader", {"pull": caller}), ("trainer", {"push": caller})],
        }
        for role, fields in cases.get(method.name, [(needed, caller)]):
            for token in (None, "x" * 48):
                assert code(method, token, **fields) == grpc.StatusCode.UNAUTHENTICATED, method.name
            for holder, roles in holders.items():
                assert (code(method, tokens[holder], **fields) not in REFUSED) == (role in roles), (
                    method.name,
                    holder,
                )


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_roles_hold_on_every_transport_and_jobs_stay_apart(secure, keys, transport):
    trainer = connect(secure, keys / "ads-trainer", transport=transport)
    create(trainer)
    push(trainer)
    trainer.save_snapshot("one")
    reader = connect(secure, keys / "ads-reader", transport=transport)
    assert reader.pull("t", [3]) == -1
    for action in (
        lambda: push(reader),
        lambda: trainer.restore("one"),
        lambda: connect(secure, keys / "feed-operator"),
    ):
        with pytest.raises(paramd.PermissionDeniedError, match="takes the role"):
            action()
    other = connect(secure, keys / "feed-operator", job="feed", transport=transport)
    for action in (lambda: other.pull("t", [3]), lambda: other.restore("one")):
        with pytest.raises(paramd.NotFoundError):
            action()
    for action in (other.save_snapshot, other.restore):
        with pytest.raises(paramd.InvalidArgumentError):
            action("../ads/one")
    assert reader.describe("t").step == 1


def expire(keys, holder):
    authority = ["-CA", keys / "authority/ca.crt", "-CAkey", keys / "authority/ca.key"]
    dates = ["-not_before", "20200101000000Z", "-not_after", "20200102000000Z"]
    certificate = keys / holder / "tls.crt"
    certificate.write_bytes(
        subprocess.check_output(["openssl", "x509", "-in", certificate, *authority, *dates])
    )


def test_a_client_with_an_expired_foreign_or_no_certificate_is_refused(secure, keys, tmp_path):
    foreign = make_credentials(tmp_path / "foreign")
    assert not fails(connect, secure, keys / "ads-trainer")
    expire(keys, "ads-trainer")
    for name in ("tls.crt", "tls.key"):
        shutil.copy(foreign / "ads-reader" / name, keys / "ads-reader")
        (keys / "ads-operator" / name).unlink()
    for credentials in (keys / "ads-trainer", keys / "ads-reader", keys / "ads-operator", ""):
        assert fails(connect, secure, credentials)
    assert not fails(connect, secure, keys / "operator")


@pytest.mark.parametrize("fault", ["expired", "foreign", "a client's", "another host's"])
def test_a_shard_with_a_bad_certificate_is_refused(keys, tmp_path, fault):
    host = "127.0.0.2" if fault == "another host's" else "127.0.0.1"
    source = {
        "foreign": make_credentials(tmp_path / "foreign") / "shard",
        "a client's": keys / "operator",
    }.get(fault)
    for name in ("tls.crt", "tls.key") if source else ():
        shutil.copy(source / name, keys / "shard")
    if fault == "expired":
        expire(keys, "shard")
    cluster = LocalCluster(tmp_path / "cluster", 1, [f"--credentials={keys}/shard"])
    cluster.addresses = [f"{host}:{free_ports(1)[0]}"]
    cluster.start(0)
    try:
        eventually(lambda: "serving as" in cluster.log(0).read_text())
        with pytest.raises(
            paramd.DeadlineExceededError, match=r"(?i)certificate|peer name|hostname"
        ):
            connect(cluster, keys / "operator")
    finally:
        cluster.__exit__()


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_tokens_and_certificates_rotate_without_a_restart(secure, keys, tmp_path, transport):
    trainer, reader = (
        connect(secure, keys / f"ads-{role}", transport=transport) for role in ("trainer", "reader")
    )
    create(trainer)
    push(trainer)
    reader.pull("t", range(8))
    before = shutil.copytree(keys, tmp_path / "before")
    shutil.rmtree(keys / "authority")
    (keys / "ads-trainer/token").unlink()
    make_credentials(keys)
    tokens = keys / "shard/tokens"
    old = [(before / f"ads-{role}/token").read_text().strip() for role in ("trainer", "reader")]
    tokens.write_text(
        "".join(line for line in tokens.read_text().splitlines(True) if line.split()[-1] not in old)
    )
    eventually(lambda: fails(reader.pull, "t", range(8)))
    eventually(
        lambda: (
            fails(connect, secure, before / "operator")
            and not fails(connect, secure, keys / "operator")
        )
    )
    push(trainer)
    assert (trainer.pull("t", range(8)) == -2).all()


def test_a_client_without_credentials_is_told_of_them(secure):
    with pytest.raises(paramd.DeadlineExceededError, match="PARAMD_CREDENTIALS"):
        paramd.Client(secure.address, credentials="", connect_timeout=1)


def test_a_renewal_adds_no_token(tmp_path):
    make_credentials(tmp_path)
    tokens = (tmp_path / "shard/tokens").read_text()
    subprocess.run(["paramctl", "credentials", tmp_path], check=True)
    assert (tmp_path / "shard/tokens").read_text() == tokens


def test_the_log_says_who_did_what_and_holds_no_secret(keys, tmp_path):
    with LocalCluster(
        tmp_path / "cluster",
        1,
        [f"--credentials={keys}/shard", "--log-format=json", "--log-level=debug"],
    ) as cluster:
        client = connect(cluster, keys / "ads-operator", name='say "hi"')
        create(client)
        client.assign("t", [[1]], ids=[1])
        client.set_lr("t", 0.5)
        client.save_snapshot("one")
        client.restore("one")
        client.remove_snapshot("one")
        client.remove("t")
        tokens = keys / "shard/tokens"
        secrets = re.findall(r"\w{48}", tokens.read_text())
        tokens.write_text(tokens.read_text() + f"somebody {secrets[0]} * operator\n")
        eventually(
            lambda: client.list() == [] and "stay as they were" in cluster.log(0).read_text()
        )
    log = cluster.log(0).read_text()
    messages = [json.loads(line)["message"] for line in log.splitlines()]
    deeds = [
        message.partition("'ads-operator', has ")[2]
        for message in messages
        if "token of" in message and "hi" in message
    ]
    assert deeds == [
        "assigned weights, starting with 't'",
        "set the rate of 't' to 0.5 after step 0",
        "saved snapshot 'one'",
        "restored snapshot 'one'",
        "removed snapshot 'one'",
        "removed 't'",
    ]
    assert not any(secret in log for secret in secrets) and "PRIVATE KEY" not in log
    assert (keys / "shard/tls.key").stat().st_mode & 0o077 == 0


def test_files_as_people_save_them_read_like_clean_ones(keys, tmp_path):
    for file in (*keys.glob("shard/*"), *keys.glob("operator/*")):
        text = file.read_text().replace(" operator *", "\tOperator  *").replace("\n", "\r\n")
        file.write_bytes(b"\xef\xbb\xbf" + text.encode() + b"\r\n")
    with LocalCluster(
        tmp_path / "cluster", 2, [f"--credentials={keys}/shard", "--mutual-tls"]
    ) as cluster:
        create(connect(cluster, keys / "operator"))


@pytest.mark.parametrize(
    "flag",
    ["--listen=0.0.0.0:7400", "--http=0.0.0.0:7401", "--peers=127.0.0.1:7400,shard.example:7400"],
)
def test_an_address_beyond_loopback_needs_tls_and_tokens(keys, tmp_path, flag):
    for missing in ([], ["tokens", "token"], ["tls.crt", "tls.key", "ca.crt"]):
        partial = shutil.copytree(
            keys / "shard", tmp_path / f"{len(missing)}", ignore=shutil.ignore_patterns(*missing)
        )
        command = ["paramd", flag, *([f"--credentials={partial}"] if missing else [])]
        environment = {"PATH": os.environ["PATH"]}
        result = subprocess.run(
            command,
            cwd=tmp_path,
            env=environment,
            capture_output=True,
            text=True,
            check=False,
            timeout=60,
        )
        assert result.returncode == 2 and "--insecure" in result.stderr
