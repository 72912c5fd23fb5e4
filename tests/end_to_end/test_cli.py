"""The CLI in a subprocess: what it prints, and its exit codes."""

import json
import os
import pty
import signal
import socket
import subprocess
from contextlib import suppress

import psutil
import pytest

from tests.support.daemon import TUNERD, cli, eventually, is_gone
from tests.support.data import write_images

LORA = "pytorch_lora_weights.safetensors"


def heed_ctrl_c():
    """A shell's background job, such as a CI step, hands down an ignored SIGINT."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def test_every_command_at_the_prompt(daemon, spec_file, other_images, tmp_path):
    def run(*arguments, code=0):
        result = daemon.cli(*arguments, cwd=tmp_path)
        assert result.returncode == code, result.stderr
        return result.stdout

    (tmp_path / "other.yaml").write_text(f"datasets: [{other_images}]")
    assert "sd3, flux, " in run("capabilities")
    (tmp_path / "resolved.yaml").write_text(run("check", spec_file, "--set", "steps=1e6"))
    assert run("start", "resolved.yaml", "--id", "walk") == "walk\n"
    assert json.loads(run("wait", "walk", "--step", "2", "--json"))["step"] >= 2
    run("wait", "walk", "--timeout", "0.1", code=5)
    run("wait", "walk", "--step", "1", "--timeout", "999999999d")
    assert run("swap", "walk", "other.yaml").startswith("walk trains on dataset revision 2 from step")
    run("validate", "walk", "--prompt", "a fox", "--prompt", "an owl", "--output", "images")
    assert sorted(path.name for path in (tmp_path / "images").iterdir()) == ["00-a-fox.png", "01-an-owl.png"]
    assert run("checkpoint", "walk").startswith("Saved step")
    assert json.loads(run("pause", "walk", "--json"))["state"] == "RUN_STATE_PAUSED"
    assert "waiting for `tunerd resume walk`" in daemon.cli("wait", "walk", "--timeout", "0.1").stderr
    assert "will train on dataset revision 3" in run("swap", "walk", spec_file)
    assert run("download", "walk", "out") == f"Saved out/{LORA} and its model card\n"
    assert f"{other_images} (7 images)" in run("status", "walk")
    assert "will train with the change from step 9000" in run(
        "update", "walk", "--set", "steps=1e4", "--at-step", "9000"
    )
    assert "steps = 10000: scheduled from step 9000" in run("status", "walk")
    step = json.loads(run("status", "walk", "--json"))["step"]
    assert (
        run(
            "start",
            "--from",
            f"walk@{step}",
            "--set",
            f"steps={step + 1}",
            "--set",
            "seed=1",
            "--id",
            "fork",
            "--wait",
        )
        == "fork\n"
    )
    run("delete", "fork")
    run("resume", "walk")
    assert "CANCELLED" in run("cancel", "walk")
    assert json.loads(run("list", "--json"))["runs"][0]["id"] == "walk"
    events = [json.loads(line) for line in run("watch", "walk", "--json", "--after", "3", code=1).splitlines()]
    assert (events[0]["sequence"], events[-1]["state"]) == ("4", "RUN_STATE_CANCELLED")
    assert "PAUSED at step" in run("logs", "walk", "--follow")
    run("delete", "walk")
    assert "walk" not in run("list")


def test_a_log_gets_a_few_plain_lines(daemon, spec_file, tmp_path):
    unseen = write_images(tmp_path / "data", seed=600)

    result = daemon.cli("start", spec_file, "--wait", "--set", "steps=60", "--set", f"datasets[0].path={unseen}")

    lines = result.stderr.splitlines()
    assert result.returncode == 0
    assert "\x1b" not in result.stderr
    assert len(lines) < 30
    for start in ("scan 0/7", "encode images 0/7", "step 1/60  loss ", "step 60/60  loss ", "SUCCEEDED"):
        assert any(line.startswith(start) for line in lines), start


def test_a_terminal_gets_a_live_bar_with_loss_and_eta(daemon, spec_file):
    ours, theirs = pty.openpty()
    env = os.environ | {"TUNERD_SERVER": daemon.address, "TERM": "xterm", "COLUMNS": "120"}
    process = subprocess.Popen(
        [*TUNERD, "start", spec_file, "--wait", "--set", "steps=1e6"],
        env=env,
        stdout=theirs,
        stderr=theirs,
        preexec_fn=heed_ctrl_c,
    )
    os.close(theirs)
    screen = b""

    while screen.count(b"ETA") < 3:
        screen += os.read(ours, 4096)
    process.send_signal(signal.SIGINT)
    with suppress(OSError):
        while data := os.read(ours, 4096):
            screen += data
    os.close(ours)

    assert process.wait() == 130
    assert b"/1000000  loss " in screen
    assert b"\x1b[2K" in screen
    assert b"Traceback" not in screen


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["status", "nobody"], 2, "There is no run named 'nobody'."),
        (["watch", "nobody"], 2, "There is no run named 'nobody'."),
        (["wait", "nobody", "--step", "-1"], 2, "-1 is not in the range"),
        (["start", "absent.yaml"], 2, "absent.yaml cannot be read: No such file"),
        (["check", "spec.json", "--set", "stesp=1"], 2, "Did you mean steps?"),
        (["check", "spec.json", "--set", "device=tpu", "--set", "seed=-1"], 2, "There are 2 problems."),
        (
            [
                "start",
                "spec.json",
                "--wait",
                "--set",
                "method=full",
                "--set",
                "steps=20",
                "--set",
                "optimizer.learning_rate=1e30",
            ],
            1,
            "not finite",
        ),
        (["list", "--server", "http://127.0.0.1:9"], 2, "Give HOST:PORT"),
        (
            ["start", "spec.json", "--wait", "--timeout", "0.002m", "--set", "steps=1e6"],
            5,
            "Gave up waiting after 0.12 s",
        ),
        (["check", "spec.json", "--set", "precision=float16"], 2, "--set precision=fp16"),
        (["swap", "any", "spec.json", "--set", "steps=5"], 2, "use `tunerd update`"),
        (["swap", "any", "."], 2, "is a folder, not a spec file"),
        (["frobnicate"], 2, "No such command"),
    ],
)
def test_a_mistake_gets_one_message_and_its_exit_code(arguments, code, message, daemon, spec_file):
    result = daemon.cli(*arguments, cwd=spec_file.parent)

    assert result.returncode == code
    assert message in result.stderr
    assert result.stderr.count("Error:") == 1


def test_an_absent_daemon_is_exit_code_4():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"

        result = cli("list", "--server", address)

    assert result.returncode == 4
    assert result.stderr.startswith(f"Error: No daemon answers at {address}.\n  Fix: Start one with `tunerd serve`")


def test_a_second_daemon_gets_neither_the_state_nor_the_port(daemon, tmp_path):
    same_state = cli("serve", "--state-dir", daemon.state, "--listen", "127.0.0.1:0", "--metrics-listen", "off")
    same_port = cli("serve", "--state-dir", tmp_path, "--listen", daemon.address, "--metrics-listen", "off")

    assert (same_state.returncode, same_port.returncode) == (1, 2)
    assert "Another daemon is using" in same_state.stderr
    assert f"--listen: {daemon.address} is in use" in same_port.stderr


def test_train_on_a_state_in_use_exits_so_that_a_job_tries_again(daemon, spec_file, tmp_path):
    result = cli("train", spec_file, "--output", tmp_path / "out", "--state-dir", daemon.state)

    assert result.returncode == 1
    assert result.stderr.startswith("Error: Another daemon is using")


@pytest.mark.slow
def test_train_stops_with_143_and_the_same_command_resumes_it(daemon, spec_file, tmp_path):
    command = ["train", spec_file, "--set", "steps=200", "--output", tmp_path / "out"]
    process = psutil.Popen([*TUNERD, *command], stderr=subprocess.PIPE, text=True)
    next(line for line in process.stderr if line.startswith("step 1/200"))
    family = process.children(recursive=True)

    process.terminate()

    assert "The same command resumes" in process.communicate()[1]
    assert process.returncode == 143
    eventually(lambda: all(map(is_gone, family)))
    changed = cli(*command, "--set", "seed=1")
    assert (changed.returncode, "differs in: seed (it was 42)" in changed.stderr) == (2, True)
    resumed = cli(*command, "--json")
    assert (resumed.returncode, json.loads(resumed.stdout)["step"]) == (0, 200)
    assert "step 1/200" not in resumed.stderr
    twin = daemon.cli("start", spec_file, "--set", "steps=200", "--wait").stdout.strip()
    daemon.cli("download", twin, tmp_path / "twin")
    assert (tmp_path / "out" / LORA).read_bytes() == (tmp_path / "twin" / LORA).read_bytes()


@pytest.mark.full
def test_train_takes_up_another_length_and_once_it_has_finished_another_format(spec_file, tmp_path):
    command = ["train", spec_file, "--output", tmp_path, "--json"]
    with subprocess.Popen([*TUNERD, *command, "--set=steps=1e6"], stderr=subprocess.PIPE, text=True) as first:
        next(line for line in first.stderr if line.startswith("step "))
        first.terminate()
        first.communicate()

    shorter = cli(*command, "--set=steps=150", "--set=export.dtype=fp16")
    kohya = cli(*command, "--set=steps=150", "--set=export.format=kohya")

    assert (json.loads(shorter.stdout)["step"], "Resuming at step" in shorter.stderr) == (150, True)
    assert (kohya.returncode, "nothing is trained" in kohya.stderr) == (0, True)
    assert b"lora_down.weight" in (tmp_path / LORA).read_bytes()
    assert "differs in: batch_size (it was 2)" in cli(*command, "--set=steps=150", "--set=batch_size=1").stderr
    assert json.loads(cli(*command, "--set=steps=200").stdout)["step"] == 200
