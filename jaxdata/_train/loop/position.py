"""Whether a stream, read from the step that a run starts at, gives the rows that were meant."""

from typing import NamedTuple

from flax import nnx

from jaxdata._core.fingerprint import digest
from jaxdata._core.stream.stream import Stream

# The optimizer's attribute for what `_orders` gives. Those are digests, so it keeps no data alive.
_ORDERS = "jaxdata_orders"
# The parts of a stream's identity that move no row.
_OF_VALUES = "data", "transform", "batch_transform"


def check_position(stream: Stream, optimizer: nnx.Optimizer, first: int) -> None:
    """Refuse a stream that would repeat rows. The optimizer notes each dataset's order."""
    # One `next` is a look at a batch. A stream lags once `fit`, which never moves it, has gone on.
    if stream.step > first + 1:
        raise ValueError(
            f"The stream was moved on to step {stream.step}, but fit would read it from step "
            f"{first}, where the optimizer is. Pass a new stream; stream.at(step) gives a batch "
            "without moving it. Or, to skip the batches before the stream's position, pass an "
            f"nnx.Optimizer after setting optimizer.step[...] = {stream.step}."
        )
    # Only the phases that have begun count, so a run may take a new course from here on.
    planned = _orders(stream)
    was = {each for each in getattr(optimizer, _ORDERS, ()) if each.start < first}
    now = {each for each in planned if each.start < first}
    if _datasets(was) & _datasets(planned) & _datasets(was ^ now):
        raise ValueError(
            f"The optimizer has taken {first:,} steps with another stream of this data: the seed, "
            "batch size, shuffle, buckets, mixture or phases differ. Going on from that step would "
            "repeat some rows within an epoch and skip others. To change course, pass "
            f"old_stream.then({first}, new_stream). Or pass a new optimizer, such as "
            "optax.adam(1e-3), which starts at step 0."
        )
    setattr(optimizer, _ORDERS, frozenset(was | planned))


class _Order(NamedTuple):
    """A digest of all that decides a dataset's rows, up to the phase that begins at `start`."""

    dataset: str
    start: int
    digest: str


def _orders(stream: Stream) -> set[_Order]:
    orders, datasets, order = set(), set(), ""
    for phase in stream._phases:
        settings = {k: v for k, v in phase.identity.items() if k not in _OF_VALUES}
        order = digest(order, settings, phase.datasets)
        datasets.update(phase.datasets)
        orders |= {_Order(dataset, phase.start, order) for dataset in datasets}
    return orders


def _datasets(orders: set[_Order]) -> set[str]:
    return {order.dataset for order in orders}
