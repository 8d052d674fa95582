import pytest

from checkpace._pacing import decider, saves


class Clock:
    """Stands in for the Pacer's clock, so that days of training take no time."""

    now = 1000.0

    def __call__(self):
        return self.now

    def train(self, pacer, steps, step_s, save_s, start=0):
        """Return the steps that were saved. `save_s` may be a function of the save's number."""
        saved = []
        for step in range(start + 1, start + steps + 1):
            self.now += step_s
            if pacer.should_save(step):
                with pacer.saving(step):
                    self.now += save_s(len(saved)) if callable(save_s) else save_s
                saved.append(step)
            if pacer.should_stop:
                break
        return saved


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    for module in (decider, saves):
        monkeypatch.setattr(module, "perf_counter", clock)
    return clock
