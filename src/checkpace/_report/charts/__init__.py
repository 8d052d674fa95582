"""Draws the charts of a page with Matplotlib.

`drawing` has the style, the colours and the axes that all charts share. Each other module draws the
charts of one kind of document, as SVG. A view imports its module only when a page asks for the
charts.
"""
