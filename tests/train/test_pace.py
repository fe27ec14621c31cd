"""The clock against a simulated device, so that no test depends on real time."""

import numpy as np
import pytest

from jaxdata._train.loop import pace


class Simulation:
    """Both the clock and the watching thread of a device that runs queued steps in order."""

    def __init__(self):
        self.now = self.free_at = 0.0

    def spend(self, seconds):
        self.now += seconds

    def dispatch(self, seconds):
        self.free_at = max(self.free_at, self.now) + seconds
        return Output(self, self.free_at)

    def submit(self, function, output):
        return output


class Output:
    def __init__(self, simulation, ready_at):
        self.simulation, self.ready_at = simulation, ready_at

    def is_ready(self):
        return self.simulation.now >= self.ready_at

    def block_until_ready(self):
        self.simulation.now = max(self.simulation.now, self.ready_at)

    def result(self):
        return self.ready_at


def simulate(monkeypatch, read, step, capacity=1):
    world = Simulation()
    monkeypatch.setattr(pace, "perf_counter", lambda: world.now)
    monkeypatch.setattr(pace, "ThreadPoolExecutor", lambda *_: world)
    clock, counts = pace.Pace(), []
    with clock.running():
        clock.compiled(world.dispatch(30.0))
        for seconds in np.resize(read, 500):
            counts.append(count := min(clock.steps_per_dispatch, capacity))
            clock.read(world.spend, seconds)
            clock.dispatched(world.dispatch(step * count), count, 8 * count)
    return clock, counts


@pytest.mark.parametrize(("read", "step"), [(0.01, 0.008), (0.01, 0.001), (0.008, 0.01)])
def test_only_reading_that_the_device_does_not_overlap_counts_as_waiting(monkeypatch, read, step):
    clock, _ = simulate(monkeypatch, read, step)
    assert clock.input_wait == pytest.approx(max(0, 1 - step / read), abs=0.01)
    assert clock.examples_per_second == pytest.approx(8 / max(read, step), rel=0.01)


@pytest.mark.parametrize(("step", "most"), [(0.001, 32), (1.0, 1)])
def test_quick_steps_share_a_dispatch_and_slow_ones_do_not(monkeypatch, step, most):
    assert set(simulate(monkeypatch, 0.0, step, capacity=32)[1][1:]) == {most}


@pytest.mark.parametrize(("burst", "wait"), [(0.018, 0.0), (0.022, 1 - 0.02 / 0.022)])
def test_batches_that_come_in_bursts_count_only_the_time_that_the_device_is_idle(
    monkeypatch, burst, wait
):
    clock, _ = simulate(monkeypatch, [burst, 0.0], 0.01)
    assert clock.input_wait == pytest.approx(wait, abs=0.01)
