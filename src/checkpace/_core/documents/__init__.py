"""The schema of every document that checkpace writes.

Each command has a module, with a Pydantic record for its document and for each part of that. The
record of its `inputs` also declares the command's options, as `_core/options.py` explains. A plan
has so many that they fill `plan_inputs`. The docstrings of records and fields become the
descriptions in the published JSON Schemas.

`base` has what all documents share, and reads and writes their files. `kinds` opens a file of any
kind, and `peek` tells a file's kind without importing every schema. `logs`, `measured` and
`shared_options` hold parts that several documents use.

A new field needs a default, so that stored documents still open.
"""
