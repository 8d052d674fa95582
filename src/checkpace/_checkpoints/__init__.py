"""The rules that keep checkpoints safe, whoever writes their bytes. Nothing here needs PyTorch.

The Store, the trainers' callbacks, their mirror and the Orbax policy all save this way:

1. At opening, `writer.take_generation` gives the launch its place in the `order` of writers.
2. `search` finds the checkpoint to resume from, and a `lineage.Lineage` checks that the script
   belongs to that checkpoint's run.
3. A `writer.Writer` shuts out older writers, and then begins, commits and prunes each save. It can
   do so from any one thread. `retention` says what is pruned, from the writer's `survey`.

A `layout.Layout` knows where one kind of checkpoint keeps its files: `folders` for a framework's,
and the Store has its own. `marks` are the empty files beside them that record writers, rollbacks,
pins and milestones. `divergence` tells when weights have turned non-finite.
"""
