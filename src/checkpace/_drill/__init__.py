"""Interrupt a real training command, relaunch it, and judge its recovery.

`drill.run_drill` tells the whole story, in three stages:

1. `reference_runs` lets the command run undisturbed. The `Reference` that comes of it says which
   steps, saves and losses to expect.
2. `interruptions` makes a `trial` of each kill, damaged checkpoint and notice. It launches the
   command, interrupts it at a moment chosen from the reference, and relaunches it.
3. `judging` compares the trials with the reference, and writes the receipt.

The first two stages go through `launch`, which starts a job from `jobs` while `watching` records
what it does in a trace. Judging reads those traces and touches no process, so a drill can be
judged again from a recording.

Beside that, `grace` works out how long a notice leaves for a save, from the command's shell
`scripts`, its Kubernetes `manifests` and Slurm's settings.
"""
