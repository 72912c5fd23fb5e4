"""The handshake's stages, through the daemon."""

import json
import shutil

import grpc
import pytest
import torch

from tests.support.daemon import events_of
from tests.support.stock import stock_pipeline
from tunerd import FailedError, RefusedError
from tunerd_proto.v1 import service_pb2 as api
from tunerd_proto.v1.service_pb2_grpc import TunerServiceStub


def test_a_mac_spec_is_refused_with_lion_as_its_fix_and_reads_no_weights(daemon, models, make_spec, tmp_path):
    model = shutil.copytree(models["sd3"], tmp_path / "model")
    for weights in model.rglob("*.safetensors"):
        weights.write_bytes(b"")
    datasets = ", ".join(f"{{path: {tmp_path}/on-the-mac, resolution: 32, repeats: 6}}" for _ in range(4))
    settings = [
        f"model.path={model}",
        "device=auto",
        "model.quantization=int8-quanto",
        "optimizer.name=adamw8bit-torchao",
        f"datasets=[{datasets}]",
    ]

    with pytest.raises(RefusedError) as raised:
        daemon.client.check(make_spec(*settings), assume_device="m1")

    (problem,) = raised.value.problems
    accepted = daemon.client.check(make_spec(*settings, *problem.overrides), assume_device="m1")
    assert (accepted.spec.optimizer.name, accepted.spec.device) == ("lion", "mps")
    assert "datasets[0].path was not checked" in accepted.skipped_checks[0]
    assert "The probe and the disk check were skipped" in accepted.skipped_checks[-1]


@pytest.mark.parametrize("family", ["flux", "sdxl"])
@pytest.mark.full
def test_a_quantized_full_fine_tune_is_refused_and_both_fixes_train(family, daemon, make_spec):
    settings = ("method=full", "model.quantization=int8-quanto", "precision=bf16", "optimizer.name=adamw-bf16")

    with pytest.raises(RefusedError) as raised:
        daemon.client.start(make_spec(*settings, family=family))

    fixes = raised.value.problems[0].fix.replace("--set ", "").split(", or ")
    assert fixes == ["method=lora", "model.quantization=none"]
    for fix in fixes:
        assert daemon.client.start(make_spec(*settings, fix, family=family)).wait().step == 4


@pytest.mark.parametrize("precision", ["fp16", "bf16", "fp32"])
@pytest.mark.slow
@pytest.mark.full_unless(precision=["fp16"])
def test_a_model_stored_in_bf16_trains_in_any_precision(precision, daemon, models, make_spec, tmp_path):
    stock_pipeline(models["sd3"]).to(torch.bfloat16).save_pretrained(tmp_path)
    settings = ("method=full", "optimizer={name: adamw8bit-bnb, schedule: linear}", "gradient_checkpointing=always")

    run = daemon.client.start(
        make_spec(f"model.path={tmp_path}", f"precision={precision}", "validation.prompts=a fox", *settings)
    )

    assert run.wait().last_validation.step == 4
    assert not any(event.step_done.skipped for event in events_of(run, "step_done"))


def test_on_a_busy_device_the_probe_waits_for_the_runs_turn_and_is_then_remembered(daemon, make_spec):
    busy = daemon.client.start(make_spec("steps=1000000"))
    busy.wait(step=1)
    spec = make_spec("optimizer.name=adafactor", "model.quantization=fp8-quanto")

    assert "the device is busy" in daemon.client.check(spec).skipped_checks[0]
    queued = daemon.client.start(spec)
    busy.pause()

    assert [event.progress.phase for event in events_of(queued, "progress")][:2] == ["probe", "probe"]
    queued.wait()
    busy.resume()
    assert not daemon.client.check(spec).skipped_checks


def test_a_swap_to_images_that_cannot_fit_is_refused(daemon, make_spec, images):
    run = daemon.client.start(make_spec("batch_size=4096", "microbatch_size=4096", family="sdxl"), paused=True)

    with pytest.raises(FailedError, match="A step needs"):
        run.swap([{"path": images, "resolution": 4096}]).wait(applied=False)


def test_a_field_from_a_newer_client_is_refused(daemon, make_spec):
    spec = make_spec()
    spec.optimizer.MergeFromString(b"\xf8\x06\x01")  # Field 111, with the value 1.

    with pytest.raises(
        RefusedError,
        match=r"the client \d\S+ The daemon does not know field 111 of CreateRunRequest.spec.optimizer",
    ):
        daemon.client.start(spec)
    with grpc.insecure_channel(daemon.address) as channel, pytest.raises(grpc.RpcError, match="field 111 of ListRuns"):
        TunerServiceStub(channel).ListRuns(api.ListRunsRequest.FromString(b"\xf8\x06\x01"))


def test_check_prints_the_memory_and_what_it_skipped(daemon, spec_file):
    result = daemon.cli("check", spec_file, "--set", "device=auto", "--set", "precision=auto", "--assume-device", "t4")
    as_json = json.loads(daemon.cli("check", spec_file, "--json").stdout)

    for line in ("#   weights ", "#   gradients ", "#   optimizer ", "#   activations ", "precision: fp16"):
        assert line in result.stdout
    assert "The probe and the disk check were skipped" in result.stderr
    assert (as_json["skipped_checks"], as_json["spec"]["microbatch_size"]) == ([], 2)


@pytest.mark.full
def test_a_compiled_optimizer_on_a_quantized_base_pauses_and_resumes_exactly(daemon, make_spec):
    settings = (
        "model.quantization=int8-torchao",
        "optimizer.name=adamw8bit-torchao",
        "precision=pure-bf16",
        "lora.rank=64",
    )
    spec = make_spec(*settings, "steps=60")
    run = daemon.client.start(spec)
    run.wait(step=2)

    run.pause()
    run.resume()

    assert daemon.weights(run) == daemon.weights(daemon.client.start(spec))
    assert not events_of(run, "warning")
