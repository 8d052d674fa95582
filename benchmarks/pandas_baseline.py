"""What an analyst would write in place of `checkpace fit`: pandas and lifelines."""

import sys

import pandas as pd
from lifelines import ExponentialFitter

jobs = pd.read_csv(
    sys.argv[1], sep="|", usecols=["Cluster", "JobID", "State", "Start", "ElapsedRaw", "AllocTRES"]
).drop_duplicates(["Cluster", "JobID", "Start"])
gpus = jobs["AllocTRES"].str.extract(r"gres/gpu=(\d+)", expand=False).astype(float)
# One cause only, where checkpace fits three and tests each.
fitter = ExponentialFitter().fit(jobs["ElapsedRaw"] * gpus / 86400, jobs["State"] == "NODE_FAIL")
print(fitter.lambda_ * 86400)
