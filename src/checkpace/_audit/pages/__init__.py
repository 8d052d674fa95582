"""Parse a saved page into sentences and tables, each with its line in the file.

`page.Page` is the result, whatever the format. `markup` fills one from HTML or Markdown, and
`plain_text` from lines of text, in which `aligned_tables` finds the tables. `pdf` extracts a PDF's
text and passes it to `plain_text`. Nothing here knows what a benchmark is.
"""
