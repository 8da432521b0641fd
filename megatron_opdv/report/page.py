"""Renders a template as a page. Each page is one file with no script, and its policy forbids requests."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from megatron_opdv.errors import UserError
from megatron_opdv.report.cards import shorten
from megatron_opdv.report.charts import format_number, format_percent


def write_page(template: str, output: Path, /, **values: Any) -> None:
    """Render `templates/{template}.html` with `values`, and replace the file `output` with it in one step.

    Raises:
        UserError: If the file cannot be written.
    """
    html = _environment().get_template(f"{template}.html").render(**values)
    partial = Path(output).parent / f".report-{os.getpid()}.partial"
    try:
        partial.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(html, encoding="utf-8", errors="replace")
        partial.replace(output)
    except OSError as error:
        with suppress(OSError):
            partial.unlink()
        raise UserError(f"cannot write {output}: {error.strerror}. Choose another --output.") from None


@cache
def _environment() -> Environment:
    """Return the Jinja environment of this package's templates, with HTML escaping and our filters."""
    environment = Environment(
        loader=PackageLoader(__package__),
        extensions=["jinja2.ext.do"],
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": format_number, "percent": format_percent, "shorten": shorten}
    return environment
