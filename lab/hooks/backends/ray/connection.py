"""Joins a Ray cluster, or starts one that stays on this machine."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

from lab.errors import InputError, first_line, import_extra

LOCAL = "local"
# A cluster that is running accepts a connection at once.
_SECONDS_TO_ANSWER = 10


@contextmanager
def connected(address: str | None) -> Iterator[Any]:
    """Connect for the length of the block, and give `ray`. A connection that the caller made is used and left open."""
    ray = import_extra("ray", "ray")
    if ray.is_initialized():
        yield ray
        return
    address = address or os.environ.get("RAY_ADDRESS") or LOCAL
    try:
        if address == LOCAL:
            _start_on_loopback(ray)
        else:
            _join(ray, address)
        yield ray
    finally:
        ray.shutdown()


def _join(ray: Any, address: str) -> None:
    try:
        url = urlsplit("//" + address.removeprefix("ray://"))
        if url.port:
            # Ray would keep trying a wrong address for many minutes.
            socket.create_connection((url.hostname, url.port), _SECONDS_TO_ANSWER).close()
        ray.init(address, logging_level="ERROR")
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        cause = first_line(error)
        if "Version mismatch" in cause:
            # Ray lists the versions of both sides on the later lines.
            cause = " ".join(str(error).split()) + ". Every machine needs the same versions of Ray and Python"
        raise InputError(f"the Ray cluster at {address} cannot be joined: {cause}") from None


def _start_on_loopback(ray: Any) -> None:
    """Start a cluster that talks to no other machine. Ray has no public switch for that, so we patch two things.

    Ray would listen on the machine's outside address. And its API server, which nothing here uses, would ask cloud
    metadata addresses where it is running, even with usage statistics off.
    """
    with (
        patch.dict(os.environ, RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"),
        patch.object(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False),
        patch.object(ray._private.node.Node, "start_api_server"),
    ):
        ray.init(LOCAL, include_dashboard=False, logging_level="ERROR")
