"""Connecting this process to a Ray cluster."""

import contextlib
import logging
import os
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from hotlap.errors import DeviceError, InputError, brief, import_extra
from hotlap.remote.ray.cluster import Cluster
from hotlap.remote.target import Remote

_RETRIES = 3
_CONNECT_SECONDS = 10


@contextlib.contextmanager
def open_cluster(remote: Remote) -> Iterator[Cluster]:
    try:
        place = urlsplit(str(remote))
        host, port = place.hostname, place.port
    except ValueError:
        host = port = None
    if not host or not port or place.path or place.username:
        raise InputError(f"A Ray target is ray://host:port, not {remote}.")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    ray = import_extra("ray", "ray")
    if ray.is_initialized():
        raise InputError("This process is already connected to Ray. Call ray.shutdown() first, or use another process.")
    try:
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
    except OSError as error:
        raise DeviceError(
            f"Could not reach {remote} ({error.strerror or 'no answer'}). Is the cluster's head running there?"
        ) from error
    _join(ray, remote)
    try:
        with tempfile.TemporaryDirectory(prefix="hotlap-") as scratch:
            yield Cluster(ray, remote, Path(scratch))
    except (ConnectionError, ray.exceptions.RayError) as error:
        raise DeviceError(f"The connection to {remote} dropped ({brief(error)}).") from error
    finally:
        ray.shutdown()


def _join(ray: Any, remote: Remote) -> None:
    address = str(remote) if _is_client_server(remote) else remote.place
    for retries_left in reversed(range(_RETRIES + 1)):
        try:
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR, configure_logging=False)
            return
        except Exception as error:
            ray.shutdown()
            # The head forks a server for each client, and now and then that child dies in gRPC as it starts.
            if not (retries_left and "Starting Ray client server failed" in str(error)):
                raise DeviceError(
                    f"Could not join {remote}: {brief(error)} Its Ray and Python must be the versions that run here. "
                    "From outside the cluster, name the head's client port, which is usually 10001."
                ) from error


def _is_client_server(remote: Remote) -> bool:
    """A head has two ports. The one for Ray Client serves any machine; its own serves the cluster's nodes."""
    try:
        import grpc
    except ImportError:  # without it there is no Ray Client
        return False
    with grpc.insecure_channel(remote.place, options=[("grpc.enable_http_proxy", 0)]) as channel:
        try:
            channel.unary_unary("/ray.rpc.RayletDriver/ClusterInfo")(b"", timeout=_CONNECT_SECONDS)
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.UNAVAILABLE and not os.environ.get("RAY_USE_TLS"):
                raise DeviceError(
                    f"What answers at {remote} is not Ray. Name the head's port 10001 or 6379."
                ) from error
            return bool(error.code() != grpc.StatusCode.UNIMPLEMENTED)
    return True
