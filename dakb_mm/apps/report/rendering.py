"""Renders the HTML templates, with autoescaping."""

import base64
from pathlib import Path
from typing import Any

import jinja2

_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader("dakb_mm.apps.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_ENVIRONMENT.filters["base64"] = lambda content: base64.b64encode(content).decode()


def render_page(template: str, path: Path, **values: Any) -> None:
    """Render the template named ``template`` with ``values``, and write it to ``path``."""
    page = _ENVIRONMENT.get_template(template).render(**values)
    path.write_text(page, encoding="utf-8", errors="backslashreplace")
