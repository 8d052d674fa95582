"""The parts of the callback for Lightning. `fit.PacedFit` drives one `trainer.fit` with them.

Lightning calls a callback in the middle of a step: later callbacks, the module's own hooks and the
logging are still to come. So `patches` wraps a few methods of its loops, and a save comes where
they return:

    for each epoch:
        for each batch:
            train on it, and run its hooks
            "batch"       paced saves are here, and a notice in a validation goes back to here
            validate if that is due, and update the plateau schedulers
            "validated"   a run that ends in mid-epoch goes on from here if its limit is raised
        run the hooks of the epoch's end
        "epoch"           and one that ends with an epoch goes on from here
    run on_train_end, and save the finished run

A resume enters the loop at the stage that was saved. The parts are:

- `launch` follows the load and the sanity check, and joins the run.
- `snapshots` takes and restores what Lightning leaves out: the place in the `loaders` and their
  `origins`, the running `metrics`, the masks of `pruning`, and attributes other than `histories`.
- `entry` puts every rank's snapshots in the checkpoint, and `tensors` the large ones beside it.
- `writing` calls Lightning's own save, and `loadable` lets its load take plain data.
- `progress` reads and sets the loops' counters, and finishes an epoch that a save has cut.
- `pauses` lets a notice end a validation.
- `older` resumes from a checkpoint that has no snapshots.
"""
