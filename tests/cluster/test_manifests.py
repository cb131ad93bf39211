"""As much of deploy/ as can be checked with no cluster."""

import kubernetes_validate
import yaml
from vllm_router.launch_router import parse_router_args

from helpers.harness import ROOT, Server
from helpers.router import routed

OBJECTS = list(yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text()))
SERVER, ROUTER = (
    manifest["spec"]["template"]["spec"]["containers"][0] for manifest in OBJECTS if manifest["kind"] == "Deployment"
)


def probes(container):
    return [value["httpGet"]["path"] for key, value in container.items() if key.endswith("Probe")]


def test_each_object_meets_its_schema():
    assert all([kubernetes_validate.validate(manifest, "1.33", strict=True) for manifest in OBJECTS])


def test_the_servers_flags_and_probes_work(model):
    with Server(model, *SERVER["args"][2:], "--host=127.0.0.1") as server:
        assert [server.send(path).status for path in probes(SERVER)] == [200] * 3


def test_the_routers_flags_and_probes_work(model):
    assert parse_router_args(ROUTER["args"]).selector == {"app": "tokenmill"}
    with routed(model, "cache_aware") as (router, _):
        assert [router.send(path).status for path in probes(ROUTER)] == [200] * 2
