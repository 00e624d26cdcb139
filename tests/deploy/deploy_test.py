"""The files in deploy/, as far as they can be tried without Docker, Kubernetes or a running systemd."""

import configparser
import fnmatch
import json
import os
import shlex
import shutil
import subprocess
import sys

import pytest
import yaml

GRACE_SECONDS = 600

# In a network namespace with nothing but loopback, where the peers never come.
PROBE = """
import json, ssl, subprocess, sys, time, urllib.request, grpc
subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
daemon = subprocess.Popen(sys.argv[1:])
context = ssl.create_default_context(cafile="keys/monitor/ca.crt")
headers = {"Authorization": "Bearer " + open("keys/monitor/token").read().strip()}
request = urllib.request.Request("https://127.0.0.1:7480/metrics", headers=headers)
found = {}
try:
    while not found:
        assert daemon.poll() is None
        try:
            with urllib.request.urlopen(request, context=context) as page:
                found["serving"] = "\\nparamd_serving 0\\n" not in page.read().decode()
        except OSError:
            time.sleep(0.05)
    status = subprocess.run(["paramctl", "--credentials=keys/monitor", "status"], capture_output=True, text=True)
    found["joining"] = "joining" in status.stdout or "etcd cannot be used" in status.stderr
    if any("--health" in argument for argument in sys.argv):
        check = grpc.insecure_channel("127.0.0.1:7401").unary_unary("/grpc.health.v1.Health/Check")
        found["live"], found["ready"] = (check(request) == b"\\x08\\x01" for request in (b"\\x0a\\x04live", b""))
finally:
    daemon.terminate()
print(json.dumps(found | {"exit": daemon.wait()}))
"""


def start(directory, arguments, environment=None):
    """Runs the daemon with these arguments, but for their paths, and returns what probes find."""
    isolated = ["unshare", "--map-root-user", "--net"]
    if not shutil.which("ip") or subprocess.run([*isolated, "true"], check=False).returncode != 0:
        pytest.skip("needs ip, and leave to make network namespaces")
    subprocess.run(
        ["paramctl", "credentials", "keys"], cwd=directory, check=True, capture_output=True
    )
    variables = {name: local(value) for name, value in (environment or {}).items()}
    command = [*isolated, sys.executable, "-c", PROBE, "paramd", *map(local, arguments)]
    return json.loads(
        subprocess.check_output(
            command, cwd=directory, env={"PATH": os.environ["PATH"]} | variables, timeout=120
        )
    )


def local(text):
    return (
        text.replace("/etc/paramd/credentials", "keys/shard")
        .replace("/var/lib/paramd/", "")
        .replace("/etc/paramd/", "")
    )


WAITING_FOR_PEERS = {"serving": False, "joining": True, "exit": 0}


def test_kubernetes(root, tmp_path):
    built = subprocess.check_output(["kustomize", "build", root / "deploy/kubernetes"])
    objects = {item["kind"]: item["spec"] for item in yaml.safe_load_all(built)}
    service, shards = objects["Service"], objects["StatefulSet"]
    pod = shards["template"]["spec"]
    (container,) = pod["containers"]
    flags = dict(argument.partition("=")[::2] for argument in container["args"])
    labels = shards["template"]["metadata"]["labels"]
    assert (
        labels
        == service["selector"]
        == shards["selector"]["matchLabels"]
        == objects["PodDisruptionBudget"]["selector"]["matchLabels"]
    )
    assert service["clusterIP"] == "None" and service["publishNotReadyAddresses"]
    assert shards["podManagementPolicy"] == "Parallel"
    assert flags["--peers"].split(",") == [
        f"paramd-{i}.{shards['serviceName']}:7400" for i in range(shards["replicas"])
    ]
    assert pod["terminationGracePeriodSeconds"] >= GRACE_SECONDS
    health = int(flags["--health"].split(":")[1])
    assert container["livenessProbe"]["grpc"] == {"port": health, "service": "live"}
    assert container["readinessProbe"]["grpc"] == {"port": health}
    mounts = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
    assert flags["--data-dir"].startswith(
        mounts[shards["volumeClaimTemplates"][0]["metadata"]["name"]]
    )
    assert flags["--credentials"] == mounts[pod["volumes"][0]["name"]]
    assert (
        container["image"]
        == subprocess.check_output(["paramd", "--version"], text=True)
        .replace(" ", ":")
        .split(":(")[0]
    )
    arguments = [argument.replace("$(POD_NAME)", "paramd-1") for argument in container["args"]]
    assert start(tmp_path, arguments) == WAITING_FOR_PEERS | {"live": True, "ready": False}


def test_kubernetes_with_a_pool(root, tmp_path):
    built = subprocess.check_output(["kustomize", "build", root / "deploy/kubernetes-pool"])
    sets, budgets = (
        {
            item["metadata"]["name"]: item["spec"]
            for item in yaml.safe_load_all(built)
            if item["kind"] == kind
        }
        for kind in ("StatefulSet", "PodDisruptionBudget")
    )
    for name, members in sets.items():
        assert budgets[name]["selector"] == members["selector"]
    etcd_pod = sets["etcd"]["template"]["spec"]
    (apart,) = etcd_pod["affinity"]["podAntiAffinity"][
        "requiredDuringSchedulingIgnoredDuringExecution"
    ]
    assert apart["labelSelector"] == sets["paramd"]["selector"]
    assert (
        f"--tag {etcd_pod['containers'][0]['image']} "
        in (root / "deploy/etcd.Dockerfile").read_text()
    )

    def arguments(name):
        (container,) = sets[name]["template"]["spec"]["containers"]
        mounts = tuple(mount["mountPath"] for mount in container["volumeMounts"])
        values = [argument.partition("=")[2] for argument in container["args"]]
        assert all(value.startswith(mounts) for value in values if value.startswith("/"))
        text = " ".join(container["args"]).replace("/etc/paramd/etcd", "keys/shard")
        for variable in container["env"]:
            text = text.replace(f"$({variable['name']})", f"{name}-0")
        assert "$" not in text
        return text.split()

    flags = dict(argument.partition("=")[::2] for argument in arguments("paramd"))
    assert sets["paramd"]["replicas"] == 2 * int(flags["--shards"])
    assert flags["--etcd"] == ",".join(
        f"etcd-{i}.etcd:2379" for i in range(sets["etcd"]["replicas"])
    )
    found = start(tmp_path, arguments("paramd"))
    assert found == WAITING_FOR_PEERS | {"live": True, "ready": False}
    # With no network, it gets as far as looking for its peers.
    command = ["unshare", "--map-root-user", "--net", "etcd", *map(local, arguments("etcd"))]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as etcd:
        started = any(
            ("etcd-0.etcd" in line and "peer" in line.lower()) or "resolv" in line
            for line in etcd.stderr
        )
        etcd.kill()
    assert started


def test_compose(root, tmp_path):
    command = ["docker-compose", "--file", root / "deploy/compose.yaml", "config", "--format=json"]
    services = json.loads(subprocess.check_output(command))["services"]
    dockerfile = (root / "deploy/Dockerfile").read_text()
    assert (
        'ENTRYPOINT ["paramd"]' in dockerfile and "PARAMD_DATA_DIR=/var/lib/paramd/" in dockerfile
    )
    assert sum("build" in service for service in services.values()) == 1
    for name, service in services.items():
        assert service["command"] == [f"--advertise={name}:7400"]
        assert service["environment"]["PARAMD_PEERS"] == ",".join(
            f"{peer}:7400" for peer in services
        )
        assert service["stop_grace_period"] == f"{GRACE_SECONDS // 60}m0s"
        assert (service["volumes"][0]["source"], service["volumes"][0]["target"]) == (
            name,
            "/var/lib/paramd",
        )
    assert (
        start(tmp_path, services["shard-0"]["command"], services["shard-0"]["environment"])
        == WAITING_FOR_PEERS
    )


@pytest.mark.parametrize("directory", ["keys", "etcd-keys"])
def test_the_keys_that_the_manifests_ask_for_stay_out_of_commits_and_images(root, directory):
    for ignores in (".gitignore", ".dockerignore"):
        patterns = [
            line.removeprefix("**/").rstrip("/") for line in (root / ignores).read_text().split()
        ]
        assert any(fnmatch.fnmatch(directory, pattern) for pattern in patterns), ignores


def test_systemd(root, tmp_path):
    text = (root / "deploy/systemd/paramd.service").read_text()
    unit = configparser.ConfigParser(interpolation=None)
    unit.read_string(text)
    assert unit["Service"]["TimeoutStopSec"] == f"{GRACE_SECONDS // 60}min"
    assert unit["Unit"]["StartLimitIntervalSec"] == "0"
    config = (root / "deploy/paramd.toml").read_text()
    assert f'data-dir = "/var/lib/{unit["Service"]["StateDirectory"]}/' in config
    (tmp_path / "paramd.toml").write_text(local(config))
    program, *arguments = shlex.split(unit["Service"]["ExecStart"])
    assert start(tmp_path, arguments) == WAITING_FOR_PEERS
    if not shutil.which("systemd-analyze"):
        pytest.skip("needs systemd-analyze")
    (copy := tmp_path / "paramd.service").write_text(text.replace(program, shutil.which("paramd")))
    verified = subprocess.run(
        ["systemd-analyze", "verify", copy], capture_output=True, text=True, check=True
    )
    assert "paramd.service" not in verified.stderr
    subprocess.run(
        ["systemd-analyze", "security", "--offline=true", "--threshold=25", copy], check=True
    )
