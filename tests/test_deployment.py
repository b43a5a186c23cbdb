"""Checks the deployment files with the programs that read them."""

import json
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import kubernetes_validate
import pytest
import yaml

from benchmarks.processes import find_free_port, run_server, run_service
from eyepoint.client import Client
from tests.support import (
    IMAGE_DIRECTORY,
    JPEG,
    ROOT,
    get_metric,
    require_executable,
    run_nginx,
    wait_until,
)

pytestmark = pytest.mark.slow
DEPLOY_DIRECTORY = ROOT / "deploy"


@pytest.mark.parametrize("host", [None, "192.0.2.1"])
def test_compose_file_is_valid_and_hardened(host):
    env = {"PATH": os.environ["PATH"]} | ({"EYEPOINT_PUBLISH_HOST": host} if host else {})
    command = [require_executable("docker-compose"), "config", "--format", "json"]
    services = json.loads(subprocess.check_output(command, cwd=ROOT, env=env))["services"]
    assert set(services) == {"eyepoint", "prometheus", "grafana"}
    for container in services.values():
        assert [port["host_ip"] for port in container["ports"]] == [host or "127.0.0.1"]
        assert container["image"][-1].isdigit()
        volumes = container.get("volumes", [])
        mounts = [volume["source"] for volume in volumes if volume["type"] == "bind"]
        assert all((ROOT / mount).exists() for mount in mounts)
    assert services["eyepoint"]["read_only"]
    assert services["grafana"]["environment"]["GF_PLUGINS_PREINSTALL_DISABLED"] == "true"
    assert services["grafana"]["environment"]["GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES"] == "false"
    assert int(services["eyepoint"]["mem_limit"]) <= 4 * 2**30


@pytest.mark.parametrize("name", ["deployment", "service", "autoscaler"])
def test_kubernetes_manifest_matches_the_schema(name):
    manifest = yaml.safe_load((DEPLOY_DIRECTORY / "kubernetes" / f"{name}.yml").read_text())
    assert kubernetes_validate.validate(manifest, "1.33", strict=True)


def test_alert_rules_pass_their_unit_tests():
    test_path = DEPLOY_DIRECTORY / "prometheus" / "alerts.test.yml"
    command = [require_executable("promtool"), "test", "rules", test_path]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr


def test_every_dashboard_query_returns_data(tmp_path):
    panels = json.loads((DEPLOY_DIRECTORY / "grafana" / "eyepoint.json").read_text())["panels"]
    pending_queries = {
        target["expr"].replace("$__rate_interval", "1m")
        for panel in panels
        for target in panel["targets"]
    }
    config_directory = shutil.copytree(DEPLOY_DIRECTORY / "prometheus", tmp_path / "config")
    config_path = config_directory / "prometheus.yml"
    port = find_free_port()
    command = [
        require_executable("prometheus"),
        f"--config.file={config_path}",
        f"--storage.tsdb.path={tmp_path}",
        f"--web.listen-address=127.0.0.1:{port}",
    ]
    with (
        run_service(workers=2) as server,
        httpx.Client() as client,
        Client(server.url).stream() as stream,
    ):
        config = config_path.read_text().replace("eyepoint:8000", f"127.0.0.1:{server.port}")
        config_path.write_text(config.replace("interval: 5s", "interval: 1s"))

        def has_data(query):
            response = client.get(f"http://127.0.0.1:{port}/api/v1/query", params={"query": query})
            samples = response.json()["data"]["result"] if response.is_success else []
            return samples and all(sample["value"][1] != "NaN" for sample in samples)

        def send_traffic_and_check_queries():
            for image in (JPEG, b"text", (IMAGE_DIRECTORY / "cat.jpg").read_bytes()):
                client.post(f"{server.url}/locate", content=image)
            stream.update(JPEG)
            pending_queries.difference_update(list(filter(has_data, pending_queries)))
            return not pending_queries

        with run_server(command, port):
            wait_until(send_traffic_and_check_queries)


def test_rolling_restart_behind_nginx_loses_no_request(tmp_path):
    ports = {"8001": find_free_port(), "8002": find_free_port(), "8080": find_free_port()}
    site = (DEPLOY_DIRECTORY / "nginx" / "eyepoint.conf").read_text()
    for default_port, port in ports.items():
        site = site.replace(f":{default_port}", f":{port}")
    site = site.replace("/dev/shm/eyepoint-nginx", "body; client_body_buffer_size 1m")
    stop_event = threading.Event()
    replicas = {ports["8001"]: ExitStack(), ports["8002"]: ExitStack()}

    def send_requests():
        with httpx.Client(base_url=f"http://127.0.0.1:{ports['8080']}", timeout=60) as client:
            statuses = []
            while not stop_event.wait(0.03):
                statuses.append(client.post("/locate", content=JPEG).status_code)
            return statuses

    with (
        ExitStack() as stack,
        run_nginx(site, ports["8080"], tmp_path),
        ThreadPoolExecutor(4) as pool,
    ):
        for port, replica in replicas.items():
            stack.enter_context(replica).enter_context(run_service(port=port))
        futures = [pool.submit(send_requests) for _ in range(4)]
        try:
            for port, replica in replicas.items():
                replica.close()
                url = replica.enter_context(run_service(port=port)).url
                with httpx.Client(base_url=url) as client:
                    wait_until(lambda: get_metric(client, "eyepoint_images_total") > 50)
        finally:
            stop_event.set()
        assert {status for future in futures for status in future.result()} == {200}


def test_wheel_serves_outside_the_checkout(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
    subprocess.run([*pip, "--target", tmp_path / "site", source], check=True)
    shutil.rmtree(source)
    port = find_free_port()
    env = {"PYTHONPATH": str(tmp_path / "site")}
    source_paths = (ROOT / "service" / "eyepoint").rglob("*.py")
    installed_paths = (
        tmp_path / "site" / path.relative_to(ROOT / "service") for path in source_paths
    )
    assert all(path.exists() for path in installed_paths)
    command = [sys.executable, tmp_path / "site" / "bin" / "eyepoint", "serve", "--port", port]
    with run_server(command, port, workers=1, env=env) as server:
        sample = httpx.get(f"{server.url}/static/sample.jpg").content
        assert len(httpx.post(f"{server.url}/locate", content=sample).json()["faces"]) == 1
