"""The ranks of a job: how a process finds the others, and how they talk.

- `environment` reads what the launcher says about this process: its rank, and the job's size.
- `gloo` opens small groups of checkpace's own between the ranks of a PyTorch job.
- `tree` joins all the ranks through such groups, with few connections and few hops.
- `agreement` finds the maxima of a few numbers while training goes on, for any framework. The
  pacing votes through it.
- `ranks` has the steps that all ranks take together and wait for, such as those of a save. A
  failure on one rank is raised on all.

Nothing here imports PyTorch or JAX. It uses whichever the program has already loaded.
"""
