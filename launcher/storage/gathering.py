"""Gathers arrays that are sharded across processes, one at a time, so that process 0 can write them."""

import collections
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from launcher.errors import UsageError
from launcher.jax_compat import internals
from launcher.storage.files.primary_process import is_first_process, is_in_group
from launcher.storage.group_channel import GroupChannel

NamedArrays = Sequence[tuple[str, Any]]
Gathered = Iterator[tuple[int, np.ndarray]]
"""Each array's position in its `NamedArrays`, and its data."""


def is_split(value: Any) -> bool:
    """Whether `value` is a JAX array that this process cannot read without the others."""
    jax = sys.modules.get("jax")
    if jax is None or not isinstance(value, jax.Array) or isinstance(value, jax.core.Tracer):
        return False
    has_replica = value.is_fully_replicated and value.sharding.addressable_devices
    return not (has_replica or value.is_fully_addressable)


def gather(name: str, array: Any) -> np.ndarray:
    """The whole of a split array, or the data of a typed key. Every process must call this."""
    import jax
    from jax.experimental.multihost_utils import process_allgather

    _check(name, array)
    with internals.without_mesh(), jax.transfer_guard("allow"):  # The job's mesh need not be the array's.
        is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
        return process_allgather(jax.random.key_data(array) if is_key else array, tiled=True)


def _check(name: str, array: Any) -> None:
    import jax

    if array.is_deleted():
        raise UsageError(f"Cannot gather {name}, which was deleted or donated. Use the newer array.")
    if not is_in_group():
        raise UsageError(f"Cannot gather {name} from other processes. Call jax.distributed.initialize first.")
    holders = {device.process_index for device in array.sharding.device_set}
    if len(holders) < jax.process_count():
        raise UsageError(
            f"Cannot gather {name}, which is only on the devices of processes {sorted(holders)}. "
            "Put it on a mesh that has devices of every process."
        )


def check_same_arrays(arrays: NamedArrays) -> None:
    """Raises in every process unless all have the same split arrays. Gathering others would hang or mix them up."""
    listing = sorted((name, array.shape, str(array.dtype)) for name, array in arrays)
    own = [len(listing), zlib.crc32(ascii(listing).encode())]
    channel = GroupChannel("start saving sharded arrays")
    if not is_first_process():
        channel.post("arrays", own)
        return channel.outcome()
    with channel.announcing_failure():
        for index, other in enumerate(channel.wait("arrays", range(1, channel.size)), 1):
            if other != own:
                raise UsageError(
                    f"The arrays that are sharded across processes differ: process 0 has {own[0]} and process "
                    f"{index} has {other[0]}. Every process must save or return them, with the same names and shapes."
                )
    channel.announce()


def with_gathered(arrays: NamedArrays, write: Callable[[Gathered], None]) -> None:
    """Calls `write` in process 0, while every process gathers `arrays`. All then return, or raise, together.

    Without arrays, this just calls `write`, in any process.
    """
    if not arrays:
        return write(iter(()))
    for name, array in arrays:
        _check(name, array)
    check_same_arrays(arrays)
    # By name, since a dict that was built from a set has another order in each process.
    order = sorted(range(len(arrays)), key=lambda index: arrays[index][0])
    gathered = ((index, gather(*arrays[index])) for index in order)
    channel = GroupChannel("finish saving sharded arrays")
    if not is_first_process():
        collections.deque(gathered, maxlen=0)
        return channel.outcome()
    with channel.announcing_failure():
        try:
            write(gathered)
        except Exception:
            collections.deque(gathered, maxlen=0)  # The other processes are waiting in the next gather.
            raise
    channel.announce()
