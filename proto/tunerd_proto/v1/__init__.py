"""The messages of the public API."""

from tunerd_proto.v1.capabilities_pb2 import *  # noqa: F403
from tunerd_proto.v1.data_pb2 import *  # noqa: F403
from tunerd_proto.v1.operation_pb2 import *  # noqa: F403
from tunerd_proto.v1.run_pb2 import *  # noqa: F403
from tunerd_proto.v1.service_pb2 import *  # noqa: F403
from tunerd_proto.v1.spec_pb2 import *  # noqa: F403
