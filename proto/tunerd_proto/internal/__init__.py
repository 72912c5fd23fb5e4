"""The messages that the daemon stores, and those that it exchanges with its jobs."""

from tunerd_proto.internal.job_pb2 import *  # noqa: F403
from tunerd_proto.internal.stored_pb2 import *  # noqa: F403
