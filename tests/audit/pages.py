"""Write an invented vendor's page in each format, and audit pages for the tests."""

import html
import textwrap

import checkpace

HEADER = ["Model", "Parameters", "Checkpoint", "Cold start", "Restore", "Speedup"]
ROWS = [
    ["Qwen3-8B", "8B", "21 GiB", "96 s", "8.1 s", "11.9x"],
    ["Qwen3-32B", "32B", "70 GiB", "231 s", "15.2 s", "15.2x"],
    ["Llama-3.3-70B", "70B", "148 GiB", "1,412 s", "26.4 s", "53.5x"],
]
BLOCKS = [
    ("h1", "Thaw restores a server in seconds"),
    (
        "p",
        "Thaw snapshots the whole process, with its GPU memory. It also works with vLLM and A100.",
    ),
    ("h2", "Setup"),
    ("p", "We ran on one node with 8x H200, serving with SGLang 0.5.2 and its default settings."),
    (
        "p",
        "A cold start is timed from the engine's launch until the server is ready to serve. "
        "A restore is timed from the restore command until the server is ready to serve.",
    ),
    ("p", "We do not state the storage path, or whether it was NVMe or tmpfs."),
    ("h2", "Results"),
    ("table", [HEADER, *ROWS]),
]


def markdown(blocks=BLOCKS):
    def render(tag, content):
        if tag == "table":
            header, *body = content
            rows = [header, ["---"] * len(header), *body]
            return "\n".join(f"| {' | '.join(row)} |" for row in rows)
        return {"h1": "# ", "h2": "## ", "p": ""}[tag] + content

    return "\n\n".join(render(tag, content) for tag, content in blocks) + "\n"


def web_page(blocks=BLOCKS):
    def render_row(tag, cells):
        return "<tr>" + "".join(f"<{tag}>{cell}</{tag}>" for cell in cells) + "</tr>"

    def render(tag, content):
        if tag == "table":
            header, *body = content
            rows = [render_row("th", header), *(render_row("td", row) for row in body)]
            return "\n".join(['<table border="1">', *rows, "</table>"])
        return f"<{tag}>{html.escape(content)}</{tag}>"

    return "\n".join(render(tag, content) for tag, content in blocks) + "\n"


def text(blocks=BLOCKS):
    def render(tag, content):
        if tag == "table":
            return "\n".join("".join(cell.ljust(16) for cell in row).rstrip() for row in content)
        return textwrap.fill(content, 60)

    return "\n\n".join(render(tag, content) for tag, content in blocks) + "\n"


def pdf(blocks=BLOCKS):
    from fpdf import FPDF

    document = FPDF()
    document.add_page()
    document.write_html(web_page(blocks))
    return bytes(document.output())


def saved(folder, content, name="page.md"):
    """Write text or bytes to a file in the folder, and return its path."""
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def audited(folder, content, name="page.md"):
    """Save the content and audit it. The name's suffix chooses the format."""
    return checkpace.audit(saved(folder, content, name))


def statuses(audit):
    return {key: item.status for key, item in audit.items}


def verdicts(audit):
    return [(ratio.claimed, ratio.verdict) for ratio in audit.ratios]
