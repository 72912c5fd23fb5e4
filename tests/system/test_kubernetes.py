import json

import pytest
import yaml

from tests.support.certificates import write_certificates
from tests.support.daemon import eventually
from tests.support.programs import CHART, REPOSITORY, free_port, run, running
from tunerd_proto.units import byte_count

pytestmark = [pytest.mark.system, pytest.mark.timeout(2400)]

EVERYTHING = {
    "secrets": {"hasReadToken": True, "tls": "tls", "clientCa": "clients", "hub": "hub"},
    "allowPaths": ["/data", "s3://pictures"],
    "flags": {"cache-size": "300GB", "keep-runs": 1000000, "keep-labelled": ["ci=true:3d", "sweep:20"]},
    "tenants": {"red_1": {"secret": "red", "allow_paths": ["/data"], "max_queue": 1000000, "may_preempt": True}},
    "env": [{"name": "TUNERD_MAX_QUEUE", "value": "5"}],
    "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}],
    "volumeMounts": [{"name": "data", "mountPath": "/data", "readOnly": True}],
    "monitoring": {"serviceMonitor": True, "prometheusRule": True, "dashboard": True, "labels": {"release": "kube"}},
    "nodeSelector": {"pool": "gpus"},
    "gpu": {"count": 2},
}
# What Kubernetes tells every pod about the Services in its namespace, unless the pod asks it not to.
SERVICE_LINKS = [
    f"{service}_{name}={value}"
    for service, port in (("TUNERD", 50051), ("TUNERD_METRICS", 9464))
    for name, value in (("PORT", f"tcp://127.0.0.1:{port}"), ("SERVICE_HOST", "127.0.0.1"), ("SERVICE_PORT", port))
]


def helm_template(values, **options):
    return run(
        "helm", "template", "tunerd", CHART, "--kube-version=1.30.0", "--values=-", input=json.dumps(values), **options
    )


def rendered(values):
    return list(filter(None, yaml.safe_load_all(helm_template(values).stdout)))


def only(kind, objects):
    (found,) = (each for each in objects if each["kind"] == kind)
    return found


def operator_type(kind):
    """The Prometheus operator's own definitions are not to hand, so these take any spec."""
    plural, schema = f"{kind.lower()}s", {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.monitoring.coreos.com"},
        "spec": {
            "group": "monitoring.coreos.com",
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}],
        },
    }


@pytest.fixture(scope="module")
def apply(tmp_path_factory):
    """Offers objects to a real API server, in a namespace at the `restricted` level."""
    work = write_certificates(tmp_path_factory.mktemp("cluster"))
    (work / "tokens").write_text("admin,admin,1,system:masters\n")
    storage, peers, port = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}", free_port()
    etcd = [f"--data-dir={work}/etcd", f"--listen-peer-urls={peers}", f"--initial-advertise-peer-urls={peers}"]
    etcd += [
        f"--initial-cluster=default={peers}",
        f"--listen-client-urls={storage}",
        f"--advertise-client-urls={storage}",
    ]
    server = {
        **dict.fromkeys(("bind-address", "advertise-address"), "127.0.0.1"),
        **dict.fromkeys(("service-account-key-file", "service-account-signing-key-file"), work / "client.key"),
        "service-account-issuer": "test",
        "etcd-servers": storage,
        "secure-port": port,
        "endpoint-reconciler-type": "none",
        "token-auth-file": work / "tokens",
        "tls-cert-file": work / "tls.crt",
        "tls-private-key-file": work / "tls.key",
    }
    access = (f"--server=https://127.0.0.1:{port}", "--token=admin", f"--certificate-authority={work}/ca.crt")

    def kubectl(*arguments, **options):
        return run(
            "kubectl", "--kubeconfig=/dev/null", f"--cache-dir={work}/cache", *access, "-n=test", *arguments, **options
        )

    def apply(objects):
        strictly = ("--dry-run=server", "--warnings-as-errors", "--validate=strict")
        return kubectl("create", *strictly, "-f", "-", input=yaml.safe_dump_all(objects), check=False)

    with (
        running(work / "etcd.log", "etcd", *etcd),
        running(
            work / "server.log", "kube-apiserver", *(f"--{name}={value}" for name, value in server.items())
        ) as process,
    ):
        eventually(lambda: process.poll() or not kubectl("get", "--raw=/readyz", check=False).returncode, timeout=240)
        assert process.poll() is None, (work / "server.log").read_text()[-2000:]
        kubectl("create", "namespace", "test")
        kubectl("label", "namespace", "test", "pod-security.kubernetes.io/enforce=restricted")
        kubectl("create", "serviceaccount", "default")
        kubectl("create", "-f", "-", input=yaml.safe_dump_all(map(operator_type, ("ServiceMonitor", "PrometheusRule"))))
        eventually(lambda: not kubectl("get", "servicemonitors,prometheusrules", check=False).returncode)
        yield apply


@pytest.mark.parametrize("values", [{}, EVERYTHING, {"gpu": {"count": 0}, "networkPolicy": {"enabled": False}}])
def test_an_api_server_accepts_the_chart_and_its_pod_at_the_restricted_level(values, apply):
    objects = rendered(values)
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "tunerd-0"}}
    pod["spec"] = json.loads(json.dumps(only("StatefulSet", objects)["spec"]["template"]["spec"]))
    pod["spec"]["volumes"].append({"name": "state", "persistentVolumeClaim": {"claimName": "state-tunerd-0"}})

    accepted = apply([*objects, pod])

    assert accepted.returncode == 0, accepted.stderr
    (container,) = pod["spec"]["containers"]
    assert container["resources"]["limits"].get("nvidia.com/gpu") == (values.get("gpu", {"count": 1})["count"] or None)
    container["securityContext"]["allowPrivilegeEscalation"] = True
    assert "violates PodSecurity" in apply([pod]).stderr


@pytest.mark.parametrize("example", ["kubernetes-job.yaml", "kubernetes-nodes.yaml"])
def test_an_api_server_accepts_the_example_job(apply, example):
    accepted = apply(list(yaml.safe_load_all((REPOSITORY / "examples" / example).read_text())))

    assert accepted.returncode == 0, accepted.stderr


def test_only_one_pod_of_the_nodes_example_has_the_database_and_no_shared_volume_has_it():
    objects = list(yaml.safe_load_all((REPOSITORY / "examples" / "kubernetes-nodes.yaml").read_text()))
    modes = {each["metadata"]["name"]: each["spec"]["accessModes"] for each in objects if "Claim" in each["kind"]}

    def modes_by_mount(job):
        pod = job["spec"]["template"]["spec"]
        claims = {each["name"]: each.get("persistentVolumeClaim", {}).get("claimName") for each in pod["volumes"]}
        return {each["mountPath"]: modes.get(claims[each["name"]]) for each in pod["containers"][0]["volumeMounts"]}

    first, others = (modes_by_mount(each) for each in objects if each["kind"] == "Job")

    assert (first["/state"], others.get("/state")) == (["ReadWriteOnce"], None)
    assert all(job[f"/state/{name}"] == ["ReadWriteMany"] for job in (first, others) for name in ("runs", "cache"))


@pytest.mark.parametrize(
    ("values", "size"),
    [({}, 200 * 2**30), ({"storage": {"size": "1.5T"}}, 600 * 10**9), ({"flags": {"cache-size": "1GB"}}, 10**9)],
)
def test_the_chart_bounds_the_cache(values, size):
    (container,) = only("StatefulSet", rendered(values))["spec"]["template"]["spec"]["containers"]

    assert [byte_count(each.partition("=")[2]) for each in container["args"] if "--cache-size" in each] == [size]


def test_the_chart_carries_the_dashboard_and_the_alerts_whole():
    objects = rendered(EVERYTHING)

    (dashboards,) = (each["data"] for each in objects if each["metadata"]["name"] == "tunerd-dashboard")
    assert [*dashboards.values()] == [(CHART / "files" / name).read_text() for name in ("dashboard.json", "fleet.json")]
    assert (
        only("ServiceMonitor", objects)["spec"]["endpoints"][0]["authorization"]["credentials"]["key"] == "read-token"
    )
    assert only("PrometheusRule", objects)["spec"] == yaml.safe_load((CHART / "files" / "alerts.yaml").read_text())
    wanted = only("ServiceMonitor", objects)["spec"]["selector"]["matchLabels"].items()
    services = [each for each in objects if each["kind"] == "Service" and wanted <= each["metadata"]["labels"].items()]
    assert [port["name"] for each in services for port in each["spec"]["ports"]] == ["metrics"]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"gpus": 2}, "gpus"),
        ({"allowPaths": []}, "allowPaths"),
        ({"flags": {"no-auth": True}}, "no-auth"),
        ({"secrets": {"clientCa": "clients"}}, "needs secrets.tls"),
        ({"tenants": {"red": {}}}, "secret"),
        ({"tenants": {"red": {"secret": "red"}}, "monitoring": {"serviceMonitor": True}}, "needs secrets.hasReadToken"),
    ],
)
def test_bad_values_are_refused(values, message):
    assert message in helm_template(values, check=False).stderr


def test_the_daemon_starts_with_the_very_arguments_and_environment_of_the_chart(containers, data_volume, tmp_path):
    pod = only("StatefulSet", objects := rendered(EVERYTHING))["spec"]["template"]["spec"]
    (container,), certificates = pod["containers"], write_certificates(tmp_path / "certificates")
    (certificates / "token").write_text("the-full-token")
    (certificates / "read-token").write_text("the-read-token")
    keys = {"tunerd-token": ("token", "read-token"), "tls": ("tls.crt", "tls.key"), "clients": ("ca.crt",)}
    user = f"--user={pod['securityContext']['runAsUser']}:{pod['securityContext']['runAsGroup']}"
    options = ["--network=none", user, data_volume, f"--volume={certificates}:/client:ro"]
    options += [f"--env={each['name']}={each.get('value', 'hf_from_a_secret')}" for each in container["env"]]
    options += [f"--env={link}" for link in SERVICE_LINKS]
    contents = {name: {key: (certificates / key).read_text() for key in each} for name, each in keys.items()}
    contents |= {each["metadata"]["name"]: each["data"] for each in objects if each["kind"] == "ConfigMap"}
    contents["red"] = {"token": "the-red-token"}
    for volume in (volume for volume in pod["volumes"] if "secret" in volume or "configMap" in volume):
        (folder := tmp_path / volume["name"]).mkdir()
        for key, text in contents[
            volume["secret"]["secretName"] if "secret" in volume else volume["configMap"]["name"]
        ].items():
            (folder / key).write_text(text)
        (mount,) = (each["mountPath"] for each in container["volumeMounts"] if each["name"] == volume["name"])
        options.append(f"--volume={folder}:{mount}:ro")
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}

    daemon = containers.start(options, container["args"])

    def probe(kind):
        target = container[f"{kind}Probe"]["httpGet"]
        get = (
            f"import urllib.request; urllib.request.urlopen('http://127.0.0.1:{ports[target['port']]}{target['path']}')"
        )
        return not containers.execute(daemon, "python", "-c", get).returncode

    eventually(lambda: probe("startup"))
    assert probe("readiness")
    assert probe("liveness")
    client = [
        f"TUNERD_{name}_FILE=/client/{file}"
        for name, file in (("CA", "ca.crt"), ("CERT", "client.crt"), ("KEY", "client.key"))
    ]
    client += [f"TUNERD_SERVER=127.0.0.1:{ports['grpc']}", "TUNERD_TOKEN=the-read-token"]
    assert containers.execute(daemon, "tunerd", "capabilities", env=client).returncode == 0
    assert containers.execute(daemon, "tunerd", "cache", "--prune", env=client).returncode == 4
    usage = containers.execute(daemon, "tunerd", "cache", "--json", env=[*client[:-1], "TUNERD_TOKEN=the-red-token"])
    assert [each["tenant"] for each in json.loads(usage.stdout)["tenants"]] == ["red_1"]
    assert containers.stop(daemon) == 0
    assert {json.loads(line)["level"] for line in containers.log(daemon).splitlines()} == {"info"}
