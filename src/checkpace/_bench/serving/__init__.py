"""Time a server's cold start against its restore from a snapshot of the whole process.

A *system* is a way to snapshot and restore: `criu` is built in, and `systems` reads others from
TOML files. In each round, `rounds` launches the server once under no system, for the baseline, and
once under each system. `server` takes one launch through its cold start, snapshot and restore,
`client` sends it requests, and `phases` splits the cold start at lines of its output. `answers`
tells whether the restored server still says the same.
"""
