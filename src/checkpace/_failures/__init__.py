"""Estimate how often a job is interrupted, from a log's table of attempts.

`estimate` leads. It reads the log into a `dataset`, fits each cause, and adds the causes' rates up
to the job's. It does so again for each segment, and for each of the log's other `readings`.

`cause` fits one cause. `events` finds its interruptions and groups them into incidents, `sample`
measures the exposure by size and age, and `rates` divides the one by the other. Three tests then
look for what one rate would hide: `age` for a hazard that changes as an attempt grows older,
`calendar` for bursts and drift, and `bad_nodes`. The last two compare the events with those that
are `expected` of the attempts then running. `checks` puts the results into findings.

The planner also needs the attempts themselves. `lifetimes` gathers those of about the job's size,
and `relaunches` measures the waits between them and finds their time limit.
"""
