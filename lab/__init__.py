"""A laboratory for looking inside open-weight language models. `__init__.pyi` lists its public names."""

import lazy_loader

from lab.runs.display import use_renderer

# Each name is imported on first use, so that what needs no model does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

use_renderer("lab.reports.notebook")
