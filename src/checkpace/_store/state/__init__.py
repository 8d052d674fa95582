"""Turn a training state into JSON and a table of tensors, and put it back.

A save walks the state with `capture`. Every value becomes a *node*: a JSON scalar, a list, or an
object whose "$" says what it was. A tensor's node holds only a key into the table of tensors.

A restore walks the saved nodes and the running state side by side with `matching`, which reports
what does not fit before anything is changed. `destinations` then chooses the memory that each
tensor is read into, which is the state's own wherever that is safe.

Both directions share one module for each kind of value: `leaves` (numbers, text, dates),
`containers`, `tensors`, `arrays` (NumPy, sparse and quantized), `modules`, `optimizers`, `rng`,
and `holders` for any other object with a state_dict. `subclasses` takes torchao's tensors apart.

What no state_dict lists is kept beside the nodes by `unlisted`, which the trainers' adapters use
too. It watches `attributes` for changes and encodes them with `plain`. `constants`, `growth` and
`gradients` each keep one more kind, and `unlisted_match` fits the result into a Store's restore.

On another world size, and for an export, no single rank's nodes are enough. `inventory` lists what
all the saving ranks held, and `weights` says which of those tensors must not be lost.
"""
