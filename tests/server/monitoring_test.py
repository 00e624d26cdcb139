"""The metrics and the status page, as Prometheus, grpcurl and a browser see them."""

import base64
import contextlib
import json
import os
import re
import shutil
import ssl
import subprocess
import time
import urllib.error
import urllib.parse
import urllib.request

import numpy as np
import pytest

import paramd
from local_cluster import LocalCluster, free_ports
from pool import LocalPool

NAME = "<script>document.title='hacked'</script>"


class Watched(LocalCluster):
    def __init__(self, directory, flags=()):
        super().__init__(directory, 2, flags)
        self.http = [f"127.0.0.1:{port}" for port in free_ports(2)]

    def start(self, shard, *flags):
        super().start(shard, f"--http={self.http[shard]}", *flags)


class WatchedPool(LocalPool):
    """Two shards, their standbys, and a spare."""

    def __init__(self, directory):
        super().__init__(directory, 2, 5)
        self.http = [f"127.0.0.1:{port}" for port in free_ports(5)]

    def command(self, number):
        return [*super().command(number), f"--http={self.http[number]}"]


def train(cluster, **options):
    with paramd.Client(cluster.address, name="<b>trainer</b>", **options) as client:
        client.create_all(
            [
                paramd.Parameter(NAME, np.zeros(4, np.float32), optimizer=paramd.SGD()),
                paramd.Table("items", 2, optimizer=paramd.SGD()),
            ]
        )
        for _ in range(5):
            client.push_pull({NAME: np.ones(4), "items": (range(10), np.ones((10, 2)))})
        client.save_snapshot("first")
        with pytest.raises(paramd.NotFoundError):
            client.pull("missing")


def get(url, context=None, **headers):
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    )
    try:
        with opener.open(urllib.request.Request(url, headers=headers)) as response:
            return response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    with Watched(tmp_path_factory.mktemp("watched")) as cluster:
        train(cluster)
        yield cluster


@pytest.fixture(scope="module")
def pooled(tmp_path_factory):
    with WatchedPool(tmp_path_factory.mktemp("pooled")) as pool:
        train(pool)
        yield pool


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool on PATH")
def test_promtool_accepts_the_metrics_and_the_rules_and_the_docs_list_them(root, pooled):
    metrics = get(f"http://{pooled.http[pooled.holder(0)]}/metrics")
    subprocess.run(["promtool", "check", "metrics"], input=metrics, text=True, check=True)
    subprocess.run(
        ["promtool", "check", "rules", root / "deploy/prometheus/alerts.yml"], check=True
    )
    subprocess.run(["promtool", "test", "rules", root / "tests/deploy/alerts_test.yml"], check=True)
    names = set(re.findall(r"^# TYPE (\w+)", metrics, re.M))

    def named_in(path):
        return {
            name.removesuffix("_bucket")
            for name in re.findall(r"paramd_\w+", (root / path).read_text())
        } - {"paramd_job"}

    assert named_in("docs/monitoring.md") == names
    assert (
        named_in("deploy/prometheus/alerts.yml") | named_in("deploy/grafana/dashboard.json")
        <= names
    )


def test_prometheus_scrapes_over_tls_and_answers_the_dashboards_queries(
    root, tmp_path, monkeypatch
):
    keys = tmp_path / "keys"
    subprocess.run(["paramctl", "credentials", keys], check=True)
    monkeypatch.setenv("PARAMD_CREDENTIALS", str(keys / "operator"))
    with Watched(tmp_path / "cluster", [f"--credentials={keys}/shard"]) as cluster:
        train(cluster)
        config = (
            (root / "deploy/prometheus/prometheus.yml")
            .read_text()
            .replace("/etc/prometheus/paramd", str(keys / "monitor"))
        )
        config = re.sub(r"targets: .*", f"targets: {cluster.http}", config).replace("15s", "1s")
        (tmp_path / "prometheus.yml").write_text(config)
        shutil.copy(root / "deploy/prometheus/alerts.yml", tmp_path)
        address = f"127.0.0.1:{free_ports(1)[0]}"

        def query(expression):
            with contextlib.suppress(OSError):
                answer = get(
                    f"http://{address}/api/v1/query?query={urllib.parse.quote(expression)}"
                )
                if isinstance(answer, str):
                    return [
                        float(sample["value"][1]) for sample in json.loads(answer)["data"]["result"]
                    ]

        with subprocess.Popen(
            ["prometheus", f"--web.listen-address={address}", "--log.level=warn"], cwd=tmp_path
        ) as prometheus:
            try:
                for _ in range(600):
                    if query("count(paramd_pushes_total >= 5)") == [2]:
                        break
                    time.sleep(0.1)
                assert query("sum(paramd_rows)") == [10]
                assert query('sum(paramd_refusals_total{cause="not_found"})') == [1]
                for panel in json.loads((root / "deploy/grafana/dashboard.json").read_text())[
                    "panels"
                ]:
                    for target in panel["targets"]:
                        assert (
                            query(
                                target["expr"]
                                .replace("$__rate_interval", "1m")
                                .replace("$job", ".*")
                            )
                            is not None
                        )
            finally:
                prometheus.kill()


def test_http_shows_each_token_only_its_own_jobs(tmp_path, monkeypatch):
    keys = tmp_path / "keys"
    subprocess.run(["paramctl", "credentials", keys, "--jobs=ads,feed"], check=True)
    monkeypatch.setenv("PARAMD_CREDENTIALS", str(keys / "operator"))
    context = ssl.create_default_context(cafile=keys / "operator/ca.crt")
    with Watched(tmp_path / "cluster", [f"--credentials={keys}/shard"]) as cluster:
        for job in ("ads", "feed"):
            train(cluster, job=job)
        token = (keys / "ads-reader/token").read_text().strip()
        basic = "Basic " + base64.b64encode(f"me:{token}".encode()).decode()
        for path in ("", "metrics", "status.json"):
            url = f"https://{cluster.http[1]}/{path}"
            assert get(url, context) == get(url, context, Authorization="Bearer " + "x" * 48) == 401
            for header in (basic, f"Bearer {token}"):
                text = get(url, context, Authorization=header)
                assert "feed" not in text and ('"ads"' in text or not path)


def test_without_tokens_the_page_answers_only_to_loopback_names(watched):
    assert get(f"http://{watched.http[0]}/status.json", Host="rebound.example") == 403
    assert "shards" in get(f"http://{watched.http[0]}/status.json", Host="localhost")


def test_grpcurl_lists_and_calls_the_service(watched):
    def grpcurl(*arguments):
        return subprocess.check_output(["grpcurl", "-plaintext", *arguments], text=True)

    assert {"paramd.v1.Paramd", "paramd.v1.Admin"} <= set(grpcurl(watched.address, "list").split())
    described = json.loads(
        grpcurl("-d", '{"names": ["items"]}', watched.address, "paramd.v1.Paramd/Describe")
    )
    assert described["tensors"][0]["step"] == "5"


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
@pytest.mark.parametrize("kind", ["watched", "pooled"])
def test_a_browser_shows_the_whole_cluster_and_names_stay_text(request, kind, tmp_path):
    watched = request.getfixturevalue(kind)
    flags = ["--headless", "--no-first-run"]
    flags += [
        f"--disable-{name}"
        for name in ("gpu", "quic", "sync", "background-networking", "component-update")
    ]
    flags += ["--no-sandbox"] if os.geteuid() == 0 else []
    command = [
        "chromium",
        *flags,
        f"--user-data-dir={tmp_path}",
        "--virtual-time-budget=3000",
        "--dump-dom",
        f"http://{watched.http[-1]}/",
    ]
    page = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    assert "2 of 2 shards serving" in page and "<title>paramd</title>" in page
    assert "&lt;script&gt;document.title" in page and "&lt;b&gt;trainer" in page
    assert page.count("<script") == 1 and page.count("<polyline") == 5
    assert all(text in page for text in (*watched.addresses, ">items<", ">first<"))
