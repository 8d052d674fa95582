"""What an analyst would write in place of `checkpace fit`: pandas and lifelines.

It reads only the columns that it needs, and makes none of checkpace's checks or diagnostics.
Arguments: the export, and how many of the three causes to fit.
"""

import sys

import pandas as pd
from lifelines import ExponentialFitter

jobs = pd.read_csv(
    sys.argv[1], sep="|", usecols=["Cluster", "JobID", "State", "Start", "ElapsedRaw", "AllocTRES"]
).drop_duplicates(["Cluster", "JobID", "Start"])
gpus = jobs["AllocTRES"].str.extract(r"gres/gpu=(\d+)", expand=False).astype(float)
for state, burn_in_s in (("NODE_FAIL", 0), ("PREEMPTED", 0), ("FAILED", 600))[: int(sys.argv[2])]:
    at_risk = jobs["ElapsedRaw"] > burn_in_s
    gpu_days = ((jobs["ElapsedRaw"] - burn_in_s) * gpus / 86400)[at_risk]
    print(ExponentialFitter().fit(gpu_days, (jobs["State"] == state)[at_risk]).lambda_ * 86400)
