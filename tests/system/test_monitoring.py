import json
import re
import time
import urllib.parse
import urllib.request

import pytest
import yaml

from tests.support.daemon import eventually
from tests.support.programs import CHART, REPOSITORY, free_port, http_status, run, running

pytestmark = pytest.mark.system

DASHBOARD = json.loads((CHART / "files" / "dashboard.json").read_text())
ALERTS = yaml.safe_load((CHART / "files" / "alerts.yaml").read_text())["groups"][0]["rules"]
RUNNING = {'tunerd_run_state{run="fox",state="running"}': "1x200"}
PAUSED = {'tunerd_run_state{run="fox",state="running"}': "0x200", 'tunerd_run_state{run="fox",state="paused"}': "1x200"}
# Each alert's series, one value a minute: where it must have fired after 90 minutes, and where it must not.
CASES = {
    "Stalled": (RUNNING | {"tunerd_idle_seconds": "0+60x200"}, PAUSED | {"tunerd_idle_seconds": "0+60x200"}),
    "Waiting": ({"tunerd_waiting": "1x200"}, {"tunerd_waiting": "0x87 1x9"}),
    "NotFinite": ({"tunerd_skipped_steps_total": "0x85 1x9"}, {"tunerd_skipped_steps_total": "0x9 1x200"}),
    "CrashLooping": ({"tunerd_restarts_total": "0x80 1 2 3x20"}, {"tunerd_restarts_total": "5x80 6x20"}),
    "Restarting": tuple(
        {'process_start_time_seconds{job="tunerd"}': values} for values in ("0x80 1 2 3x20", "0x80 1x20")
    ),
    "StaleCheckpoint": (RUNNING, RUNNING | {"tunerd_checkpoint_age_seconds": "0+60x45 0+60x45"}),
    "StarvedForData": (
        {"tunerd_data_wait_seconds_total": "0+20x200", "tunerd_step_duration_seconds_sum": "0+60x200"},
        {"tunerd_data_wait_seconds_total": "0+2x200", "tunerd_step_duration_seconds_sum": "0+60x200"},
    ),
    "LowDisk": (
        {"tunerd_disk_free_bytes": "5x200", "tunerd_disk_size_bytes": "100x200"},
        {"tunerd_disk_free_bytes": "15x200", "tunerd_disk_size_bytes": "100x200"},
    ),
    "Down": ({'up{job="other"}': "1x200"}, {'up{job="tunerd"}': "1x88 0x9", 'up{job="other"}': "0x200"}),
}


@pytest.mark.parametrize("alert", [rule["alert"] for rule in ALERTS])
def test_each_alert_fires_when_it_should_and_only_then(alert, tmp_path):
    def case(series, count):
        named = {name if "{" in name else f'{name}{{run="fox"}}': values for name, values in series.items()}
        firing = f'count(ALERTS{{alertname="{alert}", alertstate="firing"}}) or vector(0)'
        return {
            "input_series": [{"series": name, "values": values} for name, values in named.items()],
            "promql_expr_test": [
                {"expr": firing, "eval_time": "90m", "exp_samples": [{"labels": "{}", "value": count}]}
            ],
            "interval": "1m",
        }

    tests = list(map(case, CASES[alert.removeprefix("Tunerd")], (1, 0)))
    (tmp_path / "test.yaml").write_text(
        yaml.safe_dump({"rule_files": [str(CHART / "files" / "alerts.yaml")], "tests": tests})
    )

    assert "SUCCESS" in run("promtool", "test", "rules", tmp_path / "test.yaml").stdout


def test_prometheus_scrapes_a_run_and_every_panel_has_data(own_daemon, make_spec, scorer, other_images, tmp_path):
    config = yaml.safe_load((REPOSITORY / "docker" / "monitoring" / "prometheus.yaml").read_text())
    config["global"], config["rule_files"] = {"scrape_interval": "500ms"}, [str(CHART / "files" / "alerts.yaml")]
    config["scrape_configs"][0]["static_configs"] = [
        {"targets": [urllib.parse.urlsplit(own_daemon.metrics_url).netloc]}
    ]
    (tmp_path / "prometheus.yaml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_port()}"
    flags = (
        f"--config.file={tmp_path}/prometheus.yaml",
        f"--storage.tsdb.path={tmp_path}/db",
        f"--web.listen-address={address}",
    )

    def query(expression):
        for name, value in {"$instance": ".*", "$run": "fox", "$__rate_interval": "10s"}.items():
            expression = expression.replace(name, value)
        with urllib.request.urlopen(
            f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': expression})}"
        ) as answer:
            return [each for each in json.load(answer)["data"]["result"] if each["value"][1] != "NaN"]

    with running(tmp_path / "prometheus.log", "prometheus", *flags):
        eventually(lambda: http_status(f"http://{address}/-/ready") == 200)
        settings = ("steps=1000000", "validation.split=2", "validation.every=20", "checkpoint.every=20")
        settings += (f"validation.scorer={scorer}", "validation.prompts=a fox")
        fox = own_daemon.client.start(make_spec(*settings), id="fox")
        eventually(lambda: query('tunerd_step{run="$run"} > 50'))
        own_daemon.jobs("train")[0].kill()
        fox.swap([{"path": other_images}]).wait()

        wanted = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]
        wanted = [each for each in wanted if "tunerd_gpu_" not in each] + [DASHBOARD["annotations"]["list"][0]["expr"]]
        wanted += [
            re.fullmatch(r"label_values\((.*), \w+\)", each["query"])[1] for each in DASHBOARD["templating"]["list"][1:]
        ]
        wanted.append("increase(tunerd_restarts_total[5m]) > 0")
        deadline = time.monotonic() + 60
        eventually(lambda: all(map(query, wanted)) or time.monotonic() > deadline)
        assert [each for each in wanted if not query(each)] == []

    with urllib.request.urlopen(own_daemon.metrics_url) as response:
        exported = response.read().decode()
    run("promtool", "check", "metrics", input=exported)
    used = set(re.findall(r"tunerd_\w+", json.dumps([DASHBOARD, ALERTS])))
    assert used <= set(re.findall(r"tunerd_\w+", exported))
