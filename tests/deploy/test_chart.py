"""What `helm template` makes of the chart, against all that will read it."""

import json
import subprocess
import tomllib
from pathlib import Path

import jsonschema
import pytest
import ray
import yaml
from ray.serve.schema import ServeDeploySchema

from moeray.cluster.settings import API_KEY_VARIABLE, NODE_LABEL, DeploySettings, HostSettings

ROOT = Path(__file__).parents[2]
CHART = ROOT / "helm"
EXAMPLES = {path.stem: yaml.safe_load(path.read_text()) for path in CHART.glob("examples/*.yaml")}
HOST = {"name": "a", "cpu": 8, "memory": "64Gi"}
VALUES = EXAMPLES | {
    "defaults": {},
    "unusual": {
        "model": {"path": "a: folder/#1"},
        "imagePullSecrets": [{"name": "pull"}],
        "rayTokenSecret": "ray",
        "upgradeStrategy": "NewCluster",
        "cache": {"size": 0},
        "settings": {
            "quantize": "q4",
            "kv_tokens": 4_000_000,
            "served_model_name": "no",
            "max_context": "128k",
            "temperature": 0,
            "reasoning": False,
            "speculate": "mtp",
        },
        "main": {
            "gpus": 2,
            "runtimeClassName": "nvidia",
            "nodeSelector": {"gpu": "true"},
            "capabilities": ["SYS_NICE"],
            "env": [{"name": "HF_TOKEN", "value": "a: b"}],
        },
        "expertHosts": [HOST | {"retired": True}, HOST | {"name": "7", "image": "moeray:other"}],
        "podMonitor": {"enabled": True, "labels": {"release": "watch"}},
    },
}
BUILDERS = {
    "moeray.cluster.application:build": DeploySettings,
    "moeray.cluster.application:build_host": HostSettings,
}


class Release:
    def __init__(self, manifests):
        self.objects = {found["kind"]: found for found in yaml.safe_load_all(manifests)}
        spec = self.objects["RayService"]["spec"]
        self.cluster = spec["rayClusterConfig"]
        self.serve_config = yaml.safe_load(spec["serveConfigV2"])
        groups = [self.cluster["headGroupSpec"], *self.cluster["workerGroupSpecs"]]
        self.groups = {group["labels"][NODE_LABEL]: group for group in groups}
        assert len(self.groups) == len(groups)
        self.pods = {node: group["template"]["spec"] for node, group in self.groups.items()}
        self.containers = {node: pod["containers"][0] for node, pod in self.pods.items()}
        self.main, *self.hosts = [
            BUILDERS[application["import_path"]](**application["args"])
            for application in self.serve_config["applications"]
        ]

    def selected_by(self, selector):
        return [
            node
            for node, group in self.groups.items()
            if selector.items()
            <= (group["template"]["metadata"]["labels"] | group["labels"]).items()
        ]

    def ports_named(self, name):
        return {
            node: port["containerPort"]
            for node, container in self.containers.items()
            for port in container.get("ports", ())
            if port["name"] == name
        }


@pytest.fixture(scope="module")
def helm(tool):
    def run(values, *args):
        command = [tool("helm"), *args, CHART, "--values", "-"]
        return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)

    return run


def render(helm, values):
    done = helm(values, "template", "llm")
    assert done.returncode == 0, done.stderr
    return Release(done.stdout)


@pytest.fixture(scope="module", params=sorted(VALUES))
def release(helm, request):
    return render(helm, VALUES[request.param])


@pytest.mark.parametrize("name", sorted(VALUES))
def test_lint(helm, name):
    done = helm(VALUES[name], "lint", "--strict")
    assert done.returncode == 0, done.stdout


def test_ray_takes_the_serve_config(release):
    ServeDeploySchema.model_validate(release.serve_config)
    assert release.serve_config.keys() <= ServeDeploySchema.model_fields.keys()  # it ignores others
    assert release.cluster["authOptions"]["mode"] == "token"


def test_each_application_has_one_node_with_its_files(release):
    for settings in (release.main, *release.hosts):
        group = release.groups[settings.node]
        assert group["replicas"] == group["maxReplicas"] == 1
        assert volume_of(release, settings.node, settings.model) == "models"
    assert volume_of(release, release.main.node, release.main.cache_dir) == "cache"
    assert release.main.expert_hosts == bool(release.hosts)


def volume_of(release, node, path):
    mounts = release.containers[node]["volumeMounts"]
    [name] = [mount["name"] for mount in mounts if Path(path).is_relative_to(mount["mountPath"])]
    [volume] = [volume for volume in release.pods[node]["volumes"] if volume["name"] == name]
    assert len(volume) == 2, "a name and a source"
    return name


def test_only_the_router_gets_requests(release):
    router, service = release.main, release.objects["Service"]["spec"]
    assert router.host == "0.0.0.0"
    assert release.selected_by(service["selector"]) == [router.node]
    for spec in (service, release.objects["RayService"]["spec"]["serveService"]["spec"]):
        [port] = spec["ports"]
        assert release.ports_named(port["targetPort"]) == {router.node: router.port}


def test_the_key_is_on_every_node_that_might_build_the_application(release):
    for container in release.containers.values():
        [key] = [entry for entry in container["env"] if entry["name"] == API_KEY_VARIABLE]
        assert key["valueFrom"]["secretKeyRef"] == {"name": "moeray", "key": "api-key"}


@pytest.mark.parametrize(
    ("values", "args"),
    [
        ({"apiKeyFile": "/models/key"}, (Path("/models/key"), False)),
        ({"noApiKey": True}, (None, True)),
    ],
)
def test_a_key_file_or_an_open_server_needs_no_secret(helm, values, args):
    release = render(helm, values | {"podMonitor": {"enabled": True}})
    assert (release.main.api_key_file, release.main.no_api_key) == args
    assert "secretKeyRef" not in json.dumps(release.cluster)
    [endpoint] = release.objects["PodMonitor"]["spec"]["podMetricsEndpoints"]
    assert ("authorization" in endpoint) != release.main.no_api_key


def test_no_default_lowers_the_limit_that_a_cache_remembers(helm):
    assert render(helm, {}).main.cache_size is None
    for file in ROOT.glob("deploy/serve*.yaml"):
        args = yaml.safe_load(file.read_text())["applications"][0]["args"]
        assert DeploySettings(**args).cache_size is None


def test_probes_allow_any_load_that_advances_and_need_no_proxy(release):
    main = release.containers["main"]
    assert "startupProbe" not in main
    assert main["livenessProbe"]["httpGet"]["path"] == "/health?allow_loading=true"
    assert (
        main["livenessProbe"]["periodSeconds"] * main["livenessProbe"]["failureThreshold"] >= 3600
    )
    assert all(
        "readinessProbe" in release.containers[node] for node in release.pods.keys() - {"head"}
    )


def test_every_pod_outlasts_a_drain(helm):
    release = render(helm, EXAMPLES["hosts"] | {"drainSeconds": 900})
    assert release.main.drain_timeout == 900
    for node, pod in release.pods.items():
        program, argument = release.containers[node]["lifecycle"]["preStop"]["exec"]["command"]
        if node == "main":
            assert f"COPY deploy/drain.py {argument}\n" in (ROOT / "deploy/Dockerfile").read_text()
            assert pod["terminationGracePeriodSeconds"] > 900
        else:
            assert program == "sleep" and 900 < int(argument) < pod["terminationGracePeriodSeconds"]


def test_prometheus_scrapes_the_router_with_the_key(helm):
    release = render(helm, VALUES["unusual"])
    monitor = release.objects["PodMonitor"]["spec"]
    [endpoint] = monitor["podMetricsEndpoints"]
    assert release.selected_by(monitor["selector"]["matchLabels"]) == ["main"]
    assert release.ports_named(endpoint["port"]) == {"main": release.main.port}
    assert endpoint["authorization"]["credentials"] == {"name": "moeray", "key": "api-key"}


def test_values_reach_the_settings(helm):
    release = render(helm, VALUES["unusual"])
    main, [host] = release.main, release.hosts
    assert (main.gpus, main.kv_tokens, main.cache_size) == (((0,), (1,)), 4_000_000, 0)
    assert (main.max_context, main.temperature, main.reasoning) == (131072, 0, "off")
    assert release.containers["main"]["resources"]["limits"]["nvidia.com/gpu"] == "2"
    assert main.model == host.model == "/models/a: folder/#1"
    assert (host.node, host.quantize, host.speculate) == ("experts-7", "q4", "mtp")
    assert release.containers[host.node]["image"] == "moeray:other"
    own = release.containers["main"]
    assert own["securityContext"]["capabilities"] == {"drop": ["ALL"], "add": ["SYS_NICE"]}
    assert own["env"][1:] == [{"name": "HF_TOKEN", "value": "a: b"}]


def test_adding_and_retiring_hosts_restarts_nothing(helm):
    """KubeRay keeps a cluster only if groups are appended; Serve, an application left as it was."""
    a, b, c = EXAMPLES["hosts"]["expertHosts"]
    before, after = (
        render(helm, EXAMPLES["hosts"] | {"expertHosts": hosts})
        for hosts in ([a, b], [a | {"retired": True}, b, c])
    )
    assert after.cluster["workerGroupSpecs"].pop()["groupName"] == "experts-c"
    assert after.cluster == before.cluster
    assert (after.main, after.hosts[0]) == (before.main, before.hosts[1])
    assert [host.node for host in after.hosts] == ["experts-b", "experts-c"]


@pytest.mark.parametrize(
    ("values", "said"),
    [
        ({"expertHost": [HOST]}, "expertHost"),
        ({"model": {"path": "/models/v3.gguf"}}, "model"),
        ({"model": {"volume": {"claimName": "models"}}}, "claimName"),
        ({"apiKeySecret": ""}, "noApiKey: true"),
        ({"apiKeySecret": None}, "noApiKey: true"),
        ({"noApiKey": "false"}, "noApiKey"),
        ({"noApiKey": True, "apiKeyFile": "/models/key"}, "not both"),
        ({"apiKeyFile": "key"}, "apiKeyFile"),
        ({"apiKeyFile": "/key", "apiKeySecret": "", "podMonitor": {"enabled": True}}, "PodMonitor"),
        ({"settings": {"no_api_key": True}}, "no_api_key"),
        ({"cache": {"size": 200}}, "size"),
        ({"cache": {"size": "200Gi"}}, "size"),
        ({"settings": {"max-context": 4096}}, "max-context"),
        ({"settings": {"api_key": "in the clear"}}, "api_key"),
        ({"main": {"gpu": 1}}, "gpu"),
        ({"main": {"cpu": "500m"}}, "cpu"),
        ({"main": {"memory": "512GB"}}, "memory"),
        ({"expertHosts": [HOST | {"gpus": 1}]}, "gpus"),
        ({"expertHosts": [HOST | {"name": "Rack_1"}]}, "name"),
        ({"expertHosts": [{"name": "a", "cpu": 8}]}, "memory"),
        ({"expertHosts": [HOST, HOST]}, "Two expertHosts"),
        ({"expertHosts": [HOST | {"retired": True}]}, "expertReplicas"),
        ({"expertReplicas": 2}, "expertReplicas"),
    ],
)
def test_mistakes_are_refused(helm, values, said):
    done = helm(values, "template", "llm")
    assert done.returncode != 0 and said in done.stderr


def test_a_name_that_kuberay_would_refuse_is_refused(helm):
    assert "release name" in helm({}, "template", "deepseek-v3.1").stderr


def test_the_chart_keeps_up_with_the_code():
    schema = json.loads((CHART / "values.schema.json").read_text())["properties"]
    main, host = schema["settings"], schema["expertHosts"]["items"]["properties"]["settings"]
    fixed = {"model", "node", "host", "port", "api_key", "device", "drain_timeout"}
    fixed |= {"cache_dir", "cache_size", "expert_hosts", "expert_replicas", "serves"}
    fixed |= {"api_key_file", "no_api_key"}
    assert set(main["propertyNames"]["enum"]) == DeploySettings.model_fields.keys() - fixed
    fixed |= {"quantize", "experts_per_token", "speculate"}  # a host takes the main application's
    assert set(host["propertyNames"]["enum"]) == HostSettings.model_fields.keys() - fixed

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == project["version"]
    assert yaml.safe_load((CHART / "values.yaml").read_text())["rayVersion"] == ray.__version__


@pytest.fixture(scope="module")
def crd(request):
    if (path := request.config.getoption("--kuberay-crd")) is None:
        pytest.skip("needs --kuberay-crd=ray.io_rayservices.yaml")
    versions = yaml.load(path.read_text(), yaml.CSafeLoader)["spec"]["versions"]
    [schema] = [found["schema"]["openAPIV3Schema"] for found in versions if found["name"] == "v1"]
    return jsonschema.Draft4Validator(strict(schema))


def strict(schema):
    """Kubernetes would drop a misspelt key without a word."""
    for inner in (*schema.get("properties", {}).values(), schema.get("items")):
        if inner:
            strict(inner)
    if "properties" in schema:
        schema.setdefault("additionalProperties", False)
    return schema


def test_kuberay_takes_the_service(crd, release):
    service = release.objects["RayService"]
    crd.validate(service)
    misspelt = json.loads(json.dumps(service).replace("preStop", "prestop"))
    assert not crd.is_valid(misspelt)
