"""Keep the place in a loader's data, so that a resumed run gets the batches that it would have.

`place.DataPlace` is the way in, for a Run and for the trainers' callbacks. As batches pass through
it, it notes what decides their order and content:

- the process's random generators (`random_states`);
- the generators, counters and shuffled lists that the loader's own objects hold (`own_state`);
- the same two inside workers that outlive an epoch, or that resume in its middle (`worker_states`);
- now and then the loader's state_dict, with digests of the batches that followed it.

That makes a `position.Position`. After a restore, `search` goes back to it by the quickest way
that gives the same batches again. `skipping` passes over batches that need not be loaded.
`loaders` says what kind of loader it is dealing with.
"""
