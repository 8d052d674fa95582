"""Renders views as one self-contained HTML page.

`page` sorts each view's parts into the page's three sections, and fills in the template
`page.html`, which escapes all text and embeds `page.css` and the charts. `inputs` words the options
that a document was made with.
"""
