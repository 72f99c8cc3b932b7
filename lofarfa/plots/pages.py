"""HTML pages from the templates beside this file. Whatever is filled in is escaped."""

from functools import cache
from typing import Any


@cache
def _environment() -> Any:
    import jinja2

    loader = jinja2.PackageLoader("lofarfa.plots")
    return jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(**values)
