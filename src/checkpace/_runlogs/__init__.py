"""Read what a training run writes about itself.

`frameworks` knows how each training framework words its log lines. `checkpace review` uses it on
finished logs, and `checkpace drill` on the output of a running job.
"""
