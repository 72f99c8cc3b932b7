"""HTML pages from the templates in a package's folder `templates`. Whatever is filled in is escaped."""

from functools import cache
from typing import Any


@cache
def _environment(package: str) -> Any:
    import jinja2

    loader = jinja2.PackageLoader(package)
    return jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)


def template(name: str, package: str = "lofarfa.plots") -> Any:
    """Compiled on the first call."""
    return _environment(package).get_template(name)


def render(name: str, /, package: str = "lofarfa.plots", **values: Any) -> str:
    return template(name, package).render(**values)
