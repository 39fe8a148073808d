"""Runs the notebooks in examples/. `python -m tests.notebooks` stores their outputs, in a form that GitHub shows."""

import base64
import io
import os
import re
import tempfile
from pathlib import Path

import imageio.v2 as imageio
import nbformat
import numpy as np
import PIL.Image
from nbclient import NotebookClient
from nbformat.v4 import new_output

from lerobot_rl.inspection import pictures

EXAMPLES = Path(__file__).parents[1] / "examples"
_MEDIA = re.compile(r'(?:<div>)?<(?:img|video) src="data:([\w/]+);base64,([^"]*)"[^>]*>(?:</div>|</video>)')


def run(notebook, folder):
    NotebookClient(
        notebook, timeout=600, kernel_name="python3", record_timing=False, resources={"metadata": {"path": folder}}
    ).execute()


def as_stored(output):
    """Progress bars are left out. Pictures become outputs of their own, and a video becomes a strip of its frames."""
    data = output.get("data", {})
    if output.get("name") == "stderr" or "application/vnd.jupyter.widget-view+json" in data:
        return []
    if "text/html" not in data:
        return [output]
    first, *rest = _MEDIA.split(data["text/html"])
    parts = [("text/html", first)]
    for kind, content, html in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        parts += [_picture(kind, content), ("text/html", html)]
    return [new_output("display_data", {kind: content}) for kind, content in parts if content]


def _picture(kind, content):
    if kind == "video/mp4":
        with imageio.get_reader(base64.b64decode(content), "mp4") as reader:
            frames = np.stack(list(reader.iter_data())).transpose(0, 3, 1, 2)
        return "image/jpeg", pictures.strip(frames[pictures.spread(len(frames), 6)]).partition(",")[2]
    if kind == "image/png":  # a plot, which needs few colours
        plot = PIL.Image.open(io.BytesIO(base64.b64decode(content))).convert("RGB")
        plot.quantize(32, PIL.Image.Quantize.FASTOCTREE).save(file := io.BytesIO(), "PNG", optimize=True)
        return kind, base64.b64encode(file.getvalue()).decode()
    return kind, content


def store(path):
    notebook = nbformat.read(path, 4)
    metadata = dict(notebook.metadata)
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"XDG_CACHE_HOME": f"{folder}/.cache", "XDG_DATA_HOME": f"{folder}/.local/share"}
        run(notebook, folder)
    notebook.metadata = nbformat.from_dict(metadata)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [part for output in cell.outputs for part in as_stored(output)]
    text = nbformat.writes(notebook).replace(f"{folder}/.cache", "~/.cache").replace(f"{folder}/", "")
    path.write_text(text + "\n")


if __name__ == "__main__":
    for path in sorted(EXAMPLES.glob("*.ipynb")):
        store(path)
