"""Start a Run from a checkpoint that checkpace did not write.

`files` reads a torch.save file or a DCP folder as nested dicts, without running any code from it.
`parts.ForeignCheckpoint` pairs its entries with the parts of the state, finds its step with
`steps`, and loads each part through its own load_state_dict.
"""
