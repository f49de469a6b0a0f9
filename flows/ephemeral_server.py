"""The Prefect server that a flow uses: the user's, or else a temporary in-process one.

Only this module imports Prefect's internals. Those, and the requests that `flow_run_api` answers,
are why Prefect's minor version is pinned.
"""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any
from urllib.request import getproxies

from prefect.context import FlowRunContext, TaskRunContext
from prefect.events.clients import NullEventsClient
from prefect.events.worker import EventsWorker
from prefect.settings import get_current_settings, temporary_settings

from avgaze.core.errors import AvgazeError
from avgaze.core.tls_errors import describe_certificate_error, get_certificate_fix
from avgaze.flows.flow_run_api import start_api_server

# Other users of a shared machine can reach the temporary server's port.
_SECRET_PATH = f"/{secrets.token_hex()}/api"


def is_using_temporary_server() -> bool:
    """Return whether Prefect's current settings point to the temporary server."""
    return (get_current_settings().api.url or "").endswith(_SECRET_PATH)


def is_inside_run() -> bool:
    """Return whether the caller runs inside a Prefect flow or task."""
    return bool(FlowRunContext.get() or TaskRunContext.get())


def get_user_server_url() -> str | None:
    """Return the API URL of the user's Prefect server, or None if none is configured."""
    return None if is_using_temporary_server() else get_current_settings().api.url or None


@contextmanager
def ensure_prefect_server() -> Iterator[None]:
    """Run the block with the user's server, or start a temporary one if none is configured."""
    if url := get_user_server_url():
        try:
            yield
        except RuntimeError as error:
            if "Failed to reach API" not in str(error):
                raise
            if rejection := describe_certificate_error(error):
                fix = get_certificate_fix("PREFECT_API_SSL_CERT_FILE")
                raise AvgazeError(
                    url, "a Prefect server with a trusted certificate", rejection, fix
                ) from None
            fix = "start the server, or unset PREFECT_API_URL to run without a server"
            raise AvgazeError(
                url, "a running Prefect server", "no response at this URL", fix
            ) from None
        return
    if is_inside_run():  # A subflow uses the server of its parent.
        yield
        return
    settings: dict[Any, object] = {
        "api.url": _start_temporary_server(),
        "client.server_version_check_enabled": False,
        "client.csrf_support_enabled": False,
        "logging.to_api.enabled": False,
    }
    _exclude_from_proxies(_start_temporary_server().removesuffix(_SECRET_PATH))
    disable_events()
    try:
        with temporary_settings(settings):
            yield
    finally:
        EventsWorker.set_client_override(None)


def _exclude_from_proxies(origin: str) -> None:
    """Add `origin` to `no_proxy`, because Prefect's clients proxy even loopback requests."""
    proxies = getproxies()
    no_proxy = proxies.get("no", "")  # `*` is a wildcard only as the whole value.
    if proxies.keys() & {"http", "all"} and no_proxy != "*" and origin not in no_proxy:
        proxies["no"] = f"{no_proxy},{origin}".lstrip(",")
        # Export every proxy: macOS ignores its system settings once one of these variables is set.
        os.environ.update({f"{scheme}_proxy": proxy for scheme, proxy in proxies.items()})


def disable_events() -> None:
    """Discard Prefect's events, so that tasks make no requests to the temporary server."""
    EventsWorker.set_client_override(NullEventsClient)


@cache
def _start_temporary_server() -> str:
    return start_api_server(_SECRET_PATH)
