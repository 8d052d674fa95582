"""A training job, event by event. It shares no code and no formula with the product."""

from collections import Counter

import numpy as np


def simulate(
    lives, schedule, save, lag=0, restore=0, downtime=0, notice_share=0, load_risk=0, tiers=()
):
    """The share of wall time spent saving, redoing and restarting, over attempts of these lives.

    `tiers` are (oldest age, restore time) for recent checkpoints.
    """
    random, spent, age = np.random.default_rng(7), Counter(), np.inf
    for life in lives:
        restoring = next((time for oldest, time in tiers if age <= oldest), restore)
        clock = min(restoring, life)
        spent["restart"] += clock + downtime
        worked, durable, saves = 0.0, [(0.0, -np.inf)], 0
        while clock < life:
            work = min(schedule[min(saves, len(schedule) - 1)], life - clock)
            saving = min(save, life - clock - work)
            clock, worked, saves = clock + work + saving, worked + work, saves + 1
            spent["save"] += saving
            if saving == save and clock + lag <= life:
                durable.append((worked, clock + lag))
        if random.random() < notice_share:
            spent["save"] += save
            durable.append((worked, life))
        if len(durable) > 1 and random.random() < load_risk:
            durable.pop()
        kept, when = durable[-1]
        spent["work"] += kept
        spent["rework"] += worked - kept
        age = life + downtime - when
    return tuple(spent[part] / spent.total() for part in ("save", "rework", "restart"))


def losses(outcome):
    return outcome.save_loss, outcome.rework_loss, outcome.restart_loss
