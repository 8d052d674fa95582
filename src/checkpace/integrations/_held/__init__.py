"""Hold the files of a trainer's own save in host memory, so that a thread can write them.

While the trainer saves, `diverting` stands in for `torch.save` and for safetensors. Each call is
turned into one of the `files`, whose tensors are copied into the reused `memory`. What is not a
tensor is serialized there and then, so no later change to the state can reach the checkpoint.

The `holder` decides whether a save may be held at all. What is not held is written at once. The
checkpoint is the same either way, and only the time for which training waits differs.
"""
