from contextlib import ExitStack

from tunerd_proto.v1.capabilities_pb2 import Device, Machine
from tunerd_server.jobs.devices import Claim, DevicePool


def test_a_run_of_several_processes_gets_its_gpus_together_and_is_not_overtaken():
    pool = DevicePool()
    pool.add(Machine(devices=[*(Device(id=f"cuda:{n}", kind="cuda") for n in range(3)), Device(id="cpu", kind="cpu")]))
    with ExitStack() as later:
        with pool.use(Claim("cuda", (1,), processes=2)) as first:
            large = later.enter_context(pool.use(Claim("cuda", (2,), processes=3)))
            small = later.enter_context(pool.use(Claim("cuda", (3,))))
            on_cpu = later.enter_context(pool.use(Claim("cpu", (4,), processes=2)))

            assert (first.devices, large.devices, small.devices) == (["cuda:0", "cuda:1"], [], [])
            assert on_cpu.devices == ["cpu"]
        assert (large.devices, small.devices) == (["cuda:0", "cuda:1", "cuda:2"], [])
