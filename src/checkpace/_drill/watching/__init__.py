"""Record what a launch does, from outside it.

A `Watcher` polls three sources and writes what it sees into a `LaunchTrace`. `ledgers` follows the
ledger of a script that uses checkpace. `tail` gives the new lines of the output, in which `readers`
find steps and losses. `folder` notices the files that the script begins in `{dir}`.
"""
