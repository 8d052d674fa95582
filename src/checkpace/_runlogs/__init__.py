"""Read what one training run wrote about itself into a `timeline.Timeline` of attempts.

`read.read_run` takes one of three kinds of record:

- A ledger. `ledger_files` finds and decodes its files, and `ledgers` makes the attempts.
- A training log. `lines` picks out the lines that matter, with their `timestamps`. Then
  `megatron_log`, or `step_log` for any other log, turns them into events.
- A table of events, which `event_tables` turns into the same events.

`logs` joins the files of the last two kinds, and `events` assembles their events into attempts.
Whatever the record, `repair` then corrects clocks and fills gaps, using `windows` to measure the
pace of the steps and the cost of the saves.

`frameworks` knows how each training framework words its lines. `checkpace drill` also uses it, on
the output of a running job, so it imports no numerical library. A ledger is read without Polars,
which takes longer to import than a year's ledger takes to review.
"""
