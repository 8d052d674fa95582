"""Turn a file's bytes into a table of named columns, and its cells into values.

1. `streams` opens a file, gzip or standard input, and gives its bytes in blocks of whole lines.
2. `formats` tells the format from the content. For text, `header` finds the header row.
3. `delimited`, `fixed_width`, `json_tables` and `parquet` each implement `table.InputTable`, which
   yields the rows in batches, with each row's line number.
4. `columns` works out which column holds which field. `times` and `quantities` parse a column, and
   `cells` lets them name the line of a value that they refuse.

`frames` joins and filters the batches without holding a second copy of them. Nothing here knows
what a job or a run is: `_schedulers` and `_runlogs` say which column names they expect.
"""
