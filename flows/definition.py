"""The decorator that makes a function one of avgaze's Prefect flows."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from os import PathLike
from typing import Any, override

import cv2
from prefect import Flow

from avgaze.flows.ephemeral_server import (
    ensure_prefect_server,
    is_using_temporary_server,
)
from avgaze.runtime.subprocesses import make_signal_restorer

_PATH_PARAMETERS = ("videos", "gaze")
_signal_restorer: ContextVar[Callable[[], None] | None] = ContextVar("restorer", default=None)


class _SelfHostedFlow[**P, R](Flow[P, R]):
    """A flow that uses the temporary server when it is called with no server configured.

    A deployment's runs do not go through `__call__`, so Prefect can still cancel them by SIGTERM.
    """

    @override
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        token = _signal_restorer.set(make_signal_restorer())
        try:
            with ensure_prefect_server():
                return super().__call__(*args, **kwargs)
        finally:
            _signal_restorer.reset(token)

    @override
    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """Return the parameters for the server to store, without paths that may name a person."""
        if is_using_temporary_server():
            return {}  # Nothing reads them there, and serializing them imports FastAPI.
        private = {
            key: "<private path>" for key in _PATH_PARAMETERS if _is_path(parameters.get(key))
        }
        return super().serialize_parameters(parameters | private)

    @override
    def with_options(self, **options: Any) -> Flow[P, R]:
        flow = super().with_options(**options)
        flow.__class__ = type(self)  # Prefect's copy is always a plain `Flow`.
        return flow


def _is_path(value: object) -> bool:
    return isinstance(value, str | PathLike)


def define_flow[**P, R](
    name: str, *, run_name: str | None = None, validate_parameters: bool = True
) -> Callable[[Callable[P, R]], Flow[P, R]]:
    """Return a decorator that makes a function the flow `avgaze-<name>`.

    `run_name` can contain `{parameter}` fields.
    """

    def decorate(function: Callable[P, R]) -> Flow[P, R]:
        @wraps(function)
        def run_function(*args: P.args, **kwargs: P.kwargs) -> R:
            with _configure_process():
                return function(*args, **kwargs)

        return _SelfHostedFlow(
            run_function,
            name=f"avgaze-{name}",
            flow_run_name=run_name,
            validate_parameters=validate_parameters,
            persist_result=False,
        )

    return decorate


@contextmanager
def _configure_process() -> Iterator[None]:
    if restore_signals := _signal_restorer.get():
        restore_signals()
    thread_count = cv2.getNumThreads()
    cv2.setNumThreads(1)  # The tasks already use every core.
    try:
        yield
    finally:
        cv2.setNumThreads(thread_count)
