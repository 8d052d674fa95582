"""A public function for each command, which joins the layers below.

Each function reads its keywords with `read_options`, by the options that its document's inputs
declare (see `_core/options.py`). It then checks the options against each other, and hands the
inputs to the layer that does the work. `options.py` has what the functions share, and `costs/`
reads the file in `--costs`. `keywords.py` is generated, and tells type checkers the keywords.
"""
