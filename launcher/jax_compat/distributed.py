"""Joins this process to its group through `jax.distributed.initialize`, whether the launcher or the job calls it."""

import contextlib
import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from launcher.errors import UsageError, say
from launcher.jax_compat import internals
from launcher.jax_compat.internals import optional, private

Role = Literal["alone", "member", "planner"]
"""A `member` must join a group. A `planner` imports the job of a group, and must not."""

_SECONDS_WITHOUT_A_HEARTBEAT = 20
_NO_GROUP = (
    "--distributed: JAX finds no group of processes. Start the command with srun or mpirun, or give each process "
    "JAX_COORDINATOR_ADDRESS, JAX_NUM_PROCESSES and JAX_PROCESS_ID. To have the launcher start them, use --processes."
)


class _Joined(BaseException):
    """Ends a job that was called only for its own call of `initialize`."""


@dataclass
class _Settings:
    role: Role
    stopping: Callable[[], bool]
    is_probing: bool = False
    patches: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    def patch(self, owner: Any, name: str, value: Any) -> None:
        """Lasts until the end of `managed`."""
        self.patches.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)


_settings: _Settings | None = None


class _Preemption:
    """Answers `reached_preemption_sync_point`, in place of JAX's service, which would take SIGTERM away."""

    def reached_sync_point(self, step: int) -> bool:
        return bool(_settings and _settings.stopping())

    def shutdown(self) -> None:
        pass


def variables(address: str, count: int, index: int) -> dict[str, str]:
    """The environment of one process of a group. On one machine, the coordinator listens on loopback alone."""
    own = {"JAX_COORDINATOR_ADDRESS": address, "JAX_NUM_PROCESSES": str(count), "JAX_PROCESS_ID": str(index)}
    return {**own, "JAX_COORDINATOR_BIND_ADDRESS": address} if address.startswith("127.") else own


def _arguments(given: dict[str, Any]) -> dict[str, Any]:
    """The job's own arguments, except where the environment says which group this is."""
    names = "JAX_COORDINATOR_ADDRESS", "JAX_NUM_PROCESSES", "JAX_PROCESS_ID"
    address, count, index = (os.environ.get(name, "") for name in names)
    if not (address and count and index):
        return given
    if not (count.isdecimal() and index.isdecimal() and int(index) < int(count)):
        raise UsageError(
            f"JAX_PROCESS_ID is {index} and JAX_NUM_PROCESSES {count}. Give ids from 0 to the count - 1."
        )
    return {
        **given,
        "coordinator_address": address,
        "coordinator_bind_address": os.environ.get("JAX_COORDINATOR_BIND_ADDRESS"),
        "num_processes": int(count),
        "process_id": int(index),
        "cluster_detection_method": "deactivate",
    }


def _initialize(initialize: Callable[..., None], arguments: dict[str, Any]) -> None:
    """With a shorter wait for a dead process than JAX's own."""
    if "heartbeat_timeout_seconds" in inspect.signature(initialize).parameters:
        return initialize(**{"heartbeat_timeout_seconds": _SECONDS_WITHOUT_A_HEARTBEAT, **arguments})
    if internals.has_started():
        return initialize(**arguments)  # It raises JAX's own error.
    # JAX 0.6 takes intervals, and only in the method behind `initialize`. It allows ten missed beats.
    method = private("distributed.global_state.initialize")
    names = [name for name in inspect.signature(method).parameters if "heartbeat_interval" in name]
    method(**arguments, **dict.fromkeys(names, _SECONDS_WITHOUT_A_HEARTBEAT // 10))


def _try_to_join() -> bool:
    if not internals.is_distributed():
        try:
            sys.modules["jax"].distributed.initialize()
        except UsageError:
            raise
        except ValueError:  # JAX knows no cluster here.
            return False
    return True


def _join_once(settings: _Settings) -> None:
    """The launcher and the job may both call `initialize`, and JAX allows one call."""
    public = sys.modules["jax"].distributed
    initialize = public.initialize

    @functools.wraps(initialize)
    def initialize_once(*args: Any, **keywords: Any) -> None:
        given = inspect.signature(initialize).bind(*args, **keywords).arguments
        if settings.role == "member" and not internals.is_distributed():
            _initialize(initialize, _arguments(given))
            if settings.is_probing:
                raise _Joined
        elif settings.role == "member" and given.get("local_device_ids") is not None:
            say("The group was joined already, so local_device_ids may be ignored. Set JAX_LOCAL_DEVICE_IDS.")

    settings.patch(public, "initialize", initialize_once)


def _join_before_any_backend(settings: _Settings) -> None:
    """The job's import may use devices, and JAX cannot join a group after that."""
    backends = private("xla_bridge.backends")

    @functools.wraps(backends)
    def join_first() -> Any:
        if settings is _settings and not _try_to_join():
            raise UsageError(_NO_GROUP)
        return backends()

    settings.patch(private("xla_bridge"), "backends", join_first)


def on_jax_import() -> None:
    if _settings is None:
        return
    # Also in a plain run, whose job may call `initialize` at any time.
    if optional("distributed.global_state.initialize_preemption_sync_manager"):
        state = private("distributed.global_state")
        start_ours = functools.partial(setattr, state, "preemption_sync_manager", _Preemption())
        _settings.patch(state, "initialize_preemption_sync_manager", start_ours)
    if _settings.role != "alone":
        _join_once(_settings)
    if _settings.role == "member":
        _join_before_any_backend(_settings)


@contextlib.contextmanager
def managed(role: Role, stopping: Callable[[], bool]) -> Iterator[None]:
    """Goes around the import and the call of a job.

    A member joins as late as it can, when JAX first needs its devices. Until then the job may configure JAX, or call
    `initialize` with arguments of its own.
    """
    global _settings
    before, _settings = _settings, _Settings(role, stopping)
    try:
        with _settings.patches:
            if internals.is_imported():
                on_jax_import()
            yield
    finally:
        _settings = before


def join(call_job: Callable[[], Any]) -> None:
    """For a member, once the job is imported. If only the job knows the group, it is run as far as its `initialize`."""
    import jax  # noqa: F401

    assert _settings is not None
    if not internals.is_distributed() and internals.has_started():
        raise UsageError(
            "--distributed: this program has used JAX already. Call jax.distributed.initialize before that."
        )
    if _try_to_join():
        return
    _settings.is_probing = True
    try:
        call_job()
    except _Joined:
        return
    finally:
        _settings.is_probing = False
    refuse()


def keep_group() -> None:
    """Ignores the job's `shutdown`, since the run needs the group to save its result. JAX leaves it at exit."""
    assert _settings is not None
    _settings.patch(private("distributed.global_state"), "shutdown", lambda: None)


def refuse(*_: Any) -> None:
    raise UsageError(_NO_GROUP)


def membership() -> tuple[Any, int, int]:
    """The client of the group's key-value store, this process's index, and the number of processes."""
    state = private("distributed.global_state")
    # On a TPU the hardware numbers the processes, and elsewhere the backend need not start yet.
    is_tpu = private("cloud_tpu_init.running_in_cloud_tpu_vm")
    return (
        state.client,
        sys.modules["jax"].process_index() if is_tpu else state.process_id,
        state.num_processes,
    )
