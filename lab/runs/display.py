"""How a value has itself drawn, although the reports that draw it lie above it in the order of imports.

`lab/__init__.py` names the module that draws, and that module is imported when it is first needed.
"""

from importlib import import_module
from types import ModuleType

_renderer_name = ""


def use_renderer(module_name: str) -> None:
    global _renderer_name
    _renderer_name = module_name


def renderer() -> ModuleType:
    """Give the module whose `display` makes HTML for a notebook, and whose `draw` makes a matplotlib figure."""
    return import_module(_renderer_name)
