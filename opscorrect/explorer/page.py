"""Assembles the page, and reads its manifest back."""

import html
import json
import re
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
from jinja2.utils import htmlsafe_json_dumps

from opscorrect.errors import InputError
from opscorrect.outputs import Manifest

MAX_PAGE_BYTES = 48_000_000
_MANIFEST_PATTERN = re.compile(rb'<meta name="opscorrect" content="([^"]*)">')
_HEAD_BYTE_COUNT = 2048


def render_page(manifest: Manifest, content: dict[str, Any], images: dict[str, Any] | None) -> str:
    """Render the page with its styles, its script and its data inline."""
    assets = files(__package__)
    template = jinja2.Template(assets.joinpath("page.html").read_text("utf-8"), autoescape=True)
    return template.render(
        manifest=json.dumps(manifest),
        style=assets.joinpath("page.css").read_text("utf-8"),
        scripts=[assets.joinpath(name).read_text("utf-8") for name in ("map.js", "cells.js", "page.js")],
        content=_encode_json(content),
        images=_encode_json(images),
    )


def _encode_json(value: object) -> str:
    return htmlsafe_json_dumps(value, separators=(",", ":"), allow_nan=False)


def compute_image_budget(manifest: Manifest, content: dict[str, Any]) -> int:
    """Compute the bytes that the tables leave for images. Raise `InputError` if they leave none."""
    byte_count = len(render_page(manifest, content, None).encode())
    if byte_count > MAX_PAGE_BYTES:
        raise InputError(
            f"The tables alone need {byte_count / 1e6:.0f} MB, and the page's limit is {MAX_PAGE_BYTES / 1e6:.0f} MB. "
            "Run opscorrect profiles with a higher --min-cells, or fewer classes of --by."
        )
    return MAX_PAGE_BYTES - byte_count


def read_page_manifest(path: Path) -> Manifest | None:
    """Read the manifest of a page, or return None for any other file."""
    with path.open("rb") as file:
        match = _MANIFEST_PATTERN.search(file.read(_HEAD_BYTE_COUNT))
    return dict(json.loads(html.unescape(match[1].decode()))) if match else None
