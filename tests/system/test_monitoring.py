import json
import re
import time
import urllib.parse
import urllib.request
from contextlib import closing

import pytest
import yaml

from tests.support.daemon import TeamDaemon, eventually, token_of
from tests.support.programs import CHART, REPOSITORY, free_port, http_status, run, running

pytestmark = pytest.mark.system

DASHBOARD, FLEET = (json.loads((CHART / "files" / name).read_text()) for name in ("dashboard.json", "fleet.json"))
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
    "RunFailed": tuple({'tunerd_run_state{run="fox",state="failed"}': values} for values in ("0x85 1x9", "1x85 0x9")),
    "LongQueue": ({"tunerd_queued_seconds": "0+60x200"}, {"tunerd_queued_seconds": "0+60x50 0+60x50"}),
    "TenantLowDisk": tuple(
        {
            'tunerd_runs_bytes{tenant="red"}': "50x200",
            f'tunerd_cache_bytes{{tenant="red",kind="{kind}"}}': "45x200",
            'tunerd_cache_bytes{tenant="red",kind="models"}': "1x200",
            'tunerd_tenant_disk_limit_bytes{tenant="red"}': "100x200",
        }
        for kind in ("uploads", "latents")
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


@pytest.fixture
def teams(tmp_path, models, images):
    red = {"allow_paths": [str(models["sd3"]), str(images)], "max_disk": "1TB"}
    with closing(TeamDaemon(tmp_path, {"red": red}, "--cache-size=1TB")) as daemon:
        yield daemon


def test_prometheus_scrapes_a_run_and_every_panel_has_data(teams, make_spec, scorer, other_images, tmp_path):
    config = yaml.safe_load((REPOSITORY / "docker" / "monitoring" / "prometheus.yaml").read_text())
    config["global"], config["rule_files"] = (
        {"scrape_interval": "500ms", "evaluation_interval": "1s"},
        [str(CHART / "files" / "alerts.yaml")],
    )
    config["scrape_configs"][0]["static_configs"] = [{"targets": [urllib.parse.urlsplit(teams.metrics_url).netloc]}]
    config["scrape_configs"][0]["authorization"] = {"credentials": token_of("admin")}
    (tmp_path / "prometheus.yaml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_port()}"
    flags = (
        f"--config.file={tmp_path}/prometheus.yaml",
        f"--storage.tsdb.path={tmp_path}/db",
        f"--web.listen-address={address}",
    )

    def query(expression):
        variables = {"$instance": ".*", "$run": "fox", "$tenant": ".*", "$__rate_interval": "10s", "$__range": "1h"}
        for name, value in variables.items():
            expression = expression.replace(name, value)
        with urllib.request.urlopen(
            f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': expression})}"
        ) as answer:
            return [each for each in json.load(answer)["data"]["result"] if each["value"][1] != "NaN"]

    with running(tmp_path / "prometheus.log", "prometheus", *flags):
        eventually(lambda: http_status(f"http://{address}/-/ready") == 200)
        settings = ("steps=1000000", "validation.split=2", "validation.every=20", "checkpoint.every=20")
        settings += (f"validation.scorer={scorer}", "validation.prompts=a fox")
        fox = teams.client.start(make_spec(*settings), id="fox")
        eventually(lambda: query('tunerd_step{run="$run"} > 50'))
        teams.jobs("train")[0].kill()
        failing = teams.of("red").start(make_spec("optimizer.learning_rate=1e30", "steps=50"), id="owl", paused=True)
        teams.client.run("red:owl").set_priority(1, preempt=True)
        failing.resume()
        assert teams.cli("drain", tenant="red").returncode == 4
        fox.swap([{"path": other_images}]).wait()

        wanted = [target["expr"] for panel in (*DASHBOARD["panels"], *FLEET["panels"]) for target in panel["targets"]]
        wanted = [each for each in wanted if "tunerd_gpu_" not in each] + [DASHBOARD["annotations"]["list"][0]["expr"]]
        wanted += [
            re.fullmatch(r"label_values\((.*), \w+\)", each["query"])[1]
            for board in (DASHBOARD, FLEET)
            for each in board["templating"]["list"][1:]
        ]
        wanted += ["increase(tunerd_restarts_total[5m]) > 0", 'tunerd_preemptions_total{tenant="admin"} == 1']
        wanted += ['ALERTS{alertname="TunerdRunFailed", run="red:owl"}', 'tunerd_run_failures_total{code="NOT_FINITE"}']
        deadline = time.monotonic() + 60
        eventually(lambda: all(map(query, wanted)) or time.monotonic() > deadline)
        assert [each for each in wanted if not query(each)] == []

    exported = teams.scrape()
    run("promtool", "check", "metrics", input=exported)
    used = set(re.findall(r"tunerd_\w+", json.dumps([DASHBOARD, FLEET, ALERTS])))
    assert used <= set(re.findall(r"tunerd_\w+", exported))
