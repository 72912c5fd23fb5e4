"""The API as a client in another language meets it."""

from pathlib import Path

import grpc
import pytest
from google.rpc import error_details_pb2
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from grpc_status import rpc_status

from tunerd_proto.v1 import service_pb2 as api
from tunerd_proto.v1.service_pb2_grpc import TunerServiceStub

SERVICE = "tunerd.v1.TunerService"


@pytest.fixture
def channel(daemon):
    with grpc.insecure_channel(daemon.address) as channel:
        yield channel


@pytest.fixture
def stub(channel):
    return TunerServiceStub(channel)


def error_of(rpc, request):
    def call():
        response = rpc(request)
        return list(response) if hasattr(response, "__next__") else response

    with pytest.raises(grpc.RpcError) as raised:
        call()
    return raised.value


def test_health_and_reflection(channel):
    health = health_pb2_grpc.HealthStub(channel)
    reflection = ProtoReflectionDescriptorDatabase(channel)

    for name in ("", SERVICE):
        assert (
            health.Check(health_pb2.HealthCheckRequest(service=name)).status == health_pb2.HealthCheckResponse.SERVING
        )
    assert SERVICE in reflection.get_services()
    assert "CreateRun" in [method.name for method in reflection.FindFileContainingSymbol(SERVICE).service[0].method]


def test_a_refusal_carries_standard_details(stub, make_spec):
    error = error_of(stub.CheckSpec, api.CheckSpecRequest(spec=make_spec("batch_size=0", "method=magic")))

    bad_request = error_details_pb2.BadRequest()
    assert error.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert rpc_status.from_call(error).details[0].Unpack(bad_request)
    assert [(each.field, each.reason) for each in bad_request.field_violations] == [
        ("method", "UNKNOWN_VALUE"),
        ("batch_size", "OUT_OF_RANGE"),
    ]


def test_every_rpc_on_an_unknown_run_is_not_found(stub):
    methods = [
        each
        for each in api.DESCRIPTOR.services_by_name["TunerService"].methods
        if "run_id" in each.input_type.fields_by_name
    ]

    codes = {
        each.name: error_of(getattr(stub, each.name), getattr(api, each.input_type.name)(run_id="nobody")).code()
        for each in methods
    }

    assert codes.pop("CreateRun") == grpc.StatusCode.INVALID_ARGUMENT
    assert set(codes.values()) == {grpc.StatusCode.NOT_FOUND}


def test_a_request_that_is_sent_again_acts_once(daemon, stub, make_spec, other_images):
    create = api.CreateRunRequest(spec=make_spec(), paused=True, request_id="once-create")
    (run_id,) = {future.result().id for future in [stub.CreateRun.future(create) for _ in range(3)]}
    swap = api.SwapDatasetsRequest(
        run_id=run_id, request_id="once-swap", datasets=[{"path": str(other_images)}], at_step=2
    )
    resume, delete = (
        api.ResumeRunRequest(run_id=run_id, request_id="once-resume"),
        api.DeleteRunRequest(run_id=run_id, request_id="once-delete"),
    )

    for rpc, request in [(stub.SwapDatasets, swap), (stub.ResumeRun, resume)] * 2:
        rpc(request)

    assert len(daemon.client.run(run_id).wait().revisions) == 2
    assert error_of(stub.PauseRun, api.PauseRunRequest(run_id=run_id)).code() == grpc.StatusCode.FAILED_PRECONDITION
    assert (
        "already used to swap"
        in error_of(stub.PauseRun, api.PauseRunRequest(run_id=run_id, request_id="once-swap")).details()
    )
    assert stub.DeleteRun(delete) == stub.DeleteRun(delete)


def test_pages_hold_each_run_once_newest_first(daemon, stub, make_spec):
    made = [daemon.client.start(make_spec(), paused=True).id for _ in range(5)]
    request, listed = api.ListRunsRequest(page_size=2), []

    while not listed or request.page_token:
        page = stub.ListRuns(request)
        assert 1 <= len(page.runs) <= 2
        listed += [run.id for run in page.runs]
        request.page_token = page.next_page_token

    assert listed[:5] == made[::-1]
    assert listed == [run.id for run in daemon.client.list()]
    assert error_of(stub.ListRuns, api.ListRunsRequest(page_token="x")).code() == grpc.StatusCode.INVALID_ARGUMENT


def test_a_watch_resumes_from_a_sequence_number_and_only_artifacts_download(daemon, stub, make_spec):
    run = daemon.client.start(make_spec())
    events = list(run.watch())

    assert list(run.watch(after=events[4].sequence)) == events[5:]
    for name in ("", "log.txt", "exports/", "../../tunerd.db"):
        request = api.DownloadArtifactRequest(run_id=run.id, name=name)
        assert error_of(stub.DownloadArtifact, request).code() == grpc.StatusCode.NOT_FOUND


def test_the_daemon_has_not_loaded_torch(daemon, make_spec):
    daemon.client.start(make_spec()).wait()

    assert not [each.path for each in daemon.process.memory_maps() if Path(each.path).name.startswith("libtorch")]


def test_a_page_of_large_specs_fits_any_clients_limit(daemon, make_spec):
    spec = make_spec()
    spec.validation.prompts.extend(f"{number} {'x' * 19_000}" for number in range(50))
    runs = [daemon.client.start(spec, paused=True) for _ in range(6)]

    with grpc.insecure_channel(daemon.address) as channel:
        page = TunerServiceStub(channel).ListRuns(api.ListRunsRequest())

    assert 0 < len(page.runs) < 6
    assert [run.id for run in daemon.client.list()][:6] == [run.id for run in reversed(runs)]
    for run in runs:
        run.delete()
