"""Work out where a run's time went, and whether its plan still holds.

`reviewing.review_run` is the way in. It takes the `Timeline` that `_runlogs` reads from the run's
record, and then:

1. `active_plan` finds the plan that the run is held against.
2. `scheduler` adds causes and queue times, if the scheduler's log was given.
3. `accounting` gives each second of each attempt to productive time or to one loss.
4. `costs` measures saves and restores from those accounts, and `compute` the GPUs and the MFU.
5. `rate` and `checks` compare the run with the plan. `drift` is the statistical test behind `rate`.
6. `advice` says what would shrink the largest loss.

If the plan no longer holds, `next_plan` chooses the options of a new one.
"""
