"""Start a command, signal it and kill it, on this machine or through a scheduler.

`local.LocalJob` has the methods that a drill uses. The other kinds of job derive from it, because
each has a process on this machine too, if only the scheduler's client.
"""
