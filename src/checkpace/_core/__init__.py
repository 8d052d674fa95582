"""What every other package shares. It is light enough to import in a training loop.

- Input and output: `units` reads the quantities that users type, and `wording` writes them back.
  A mistake becomes one of the `errors`, and a warning one of the `findings`.
- Formats: `documents` has the commands' results, and `ledger` the records that a job keeps.
- Storage: `locations` gives folders and buckets one interface, and `files` writes safely.
- Arithmetic: `intervals` has the closed forms, `solve` the searches, and `samples` the summaries.
- The machine: `host` describes it, and `processes` and `scratch` clean up what a tool starts on it.
"""
