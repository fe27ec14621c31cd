"""Whether a stream, read from the step that a run starts at, gives the rows that were meant."""

from flax import nnx

from jaxdata._core.fingerprint import digest
from jaxdata._core.stream.stream import Stream

# The optimizer's attribute for (dataset, order) pairs. They are digests, so it keeps no data alive.
_ORDERS = "jaxdata_orders"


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
    order = digest({k: v for k, v in stream._identity.items() if "transform" not in k})
    orders = dict(getattr(optimizer, _ORDERS, ()) if first else ())
    for view in stream._plan.parts or [stream._plan.view]:
        if orders.setdefault(view.fingerprint(), order) != order:
            raise ValueError(
                f"The optimizer has taken {first:,} steps with another stream of this data: the "
                "seed, batch size, shuffle, buckets or mixture differ. Going on from that step "
                "would repeat some rows within an epoch and skip others. Build the stream as it "
                "was, or pass a new optimizer, such as optax.adam(1e-3), which starts at step 0."
            )
    setattr(optimizer, _ORDERS, tuple(orders.items()))
