"""The PyTorch checkpoint store. docs/format.md specifies the files that it writes.

`store.Store` is the way in. Every rank makes the same calls, and `ranks` carries out each stage on
all of them together, so that a failure on one rank is raised on all.

A save blocks training for three stages:

1. `state.capture` separates the state into JSON nodes and a table of tensors.
2. `planning` decides which rank writes which tensor, once `replicas` has compared the ranks' copies
   by their hashes (`hashing`). `copies` says which piece of a tensor a rank holds, and `grids`
   describes regular shards in a few numbers. `shards` lays each rank's share out as
   safetensors files.
3. `staging` copies that share into a reused buffer. With the nodes, it makes a `snapshot`.
   `gpus` has the calls to CUDA, and `first_save` sizes the buffer before any save has.

Training then goes on, while `saving` writes the snapshot from a background thread, first to the
local tier if there is one. The copy is checksummed and scanned for weights that are not finite.
`steadiness` notices the tensors that stay the same, and `reuse` links or copies their files.
Rank 0 commits it by writing the `manifest`, older checkpoints are pruned, and the caller's
`handle.Save` is done.

A restore starts in `restoring`, which tries the checkpoints that `catalog` lists, newest first.
For each of them, `filling` takes these stages:

1. `reader` reads the manifest and this rank's record, and checks every block against its checksum.
2. `state.matching` pairs the saved nodes with the running state, and refuses any mismatch while
   the state is untouched. On another world size, `resizing` also refuses to lose a weight.
3. `loading` copies the stored bytes into the state's tensors, however they were sharded.
   Through `sharing`, a node reads a block once however many of its ranks need it.
4. The match is applied: other values are put in place, and each load_state_dict is called.

`export` uses the same reader and loader, with no running state, to write one model for other
programs. `foreign` goes the other way, and reads what other programs wrote.
The rules that all writers share, for fencing, retention and rollbacks, are in `_checkpoints`.
"""
