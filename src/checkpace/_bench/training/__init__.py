"""Time the saves and restores of checkpoint engines during real training steps.

The command's own process trains nothing. `rounds` decides what runs next, and `launcher` starts a
new `worker` process for it on every rank, so that a crash, a staging buffer or a GPU's memory
belongs to one engine alone. The two sides talk in `messages`. `capacity` refuses a benchmark that
would not fit.

A worker builds one of the `workloads`, and then does one of two jobs. With one of the `engines`,
it runs a `trial`: restore, check, train and save. `storage` makes each save durable in the same
way, and `trees` flattens and digests the state. With no engine, `fresh` times a start from nothing,
and `limits` times a plain copy, write and read. `lockstep` keeps the ranks' clocks together.
"""
