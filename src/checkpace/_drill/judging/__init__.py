"""Judge a drill from its traces. Nothing here starts or watches a process.

`resume`, `losses`, `state`, `damage` and `notice` each ask one question of one trial, and answer
with a `judgement`. `checks` combines those over all trials. `costs` times the saves, `budget` sets
them against the grace period, and `receipt` puts it all into the document.
"""
