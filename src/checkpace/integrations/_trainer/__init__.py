"""The parts of the callback for Transformers' Trainer.

As training begins, the callback finds its Trainer and checks the private methods that it needs
(`hooks`), and compares the script's `arguments` with the run's. It then hands over to `loop`, which
runs the Trainer's epochs from the saved place, and decides after each step whether to save or stop.

`saves` runs the Trainer's own save under the session's commit, and adds one of the `rank_files` for
each rank. That has what the Trainer leaves out: the `progress` through the step and the epoch, the
place in the data, and the `attributes` that training has changed. A folder that the stock Trainer
wrote has no such file, and `stock_folders` tells whether it is whole. The large files are written
in the background, unless `readers` finds code that may need them at once.

A notice can end an evaluation in its middle (`evaluations`), which then runs after the resume.
"""
