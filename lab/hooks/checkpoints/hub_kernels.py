"""Keeps transformers from fetching kernels from the Hub, because a kernel is remote code.

`USE_HUB_KERNELS=NO` would not do: some versions read it only at import, and quantised layers ignore it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn
from unittest.mock import patch

from transformers.integrations import hub_kernels

from lab.errors import InputError

# Transformers runs these formats with kernels from the Hub, and can expand them to plain weights instead.
_EXPANDABLE_FORMATS = ("fp8", "mxfp8", "mxfp4", "metal")


def choose_local_kernels(config: Any, trust_remote_code: bool) -> None:
    """Change a checkpoint's config so that its model needs no kernel from the Hub.

    With `trust_remote_code`, quantised weights stay quantised and may fetch their kernels.
    """
    # A checkpoint can name any Hub repository in these two settings.
    config._attn_implementation = None
    config._experts_implementation = None
    if trust_remote_code:
        return
    for part in (config, config.get_text_config(decoder=True)):
        quantization = getattr(part, "quantization_config", None)
        if isinstance(quantization, dict) and quantization.get("quant_method") in _EXPANDABLE_FORMATS:
            quantization["dequantize"] = True


@contextmanager
def refusing_hub_kernels() -> Iterator[None]:
    """Make each request for a Hub kernel raise an `InputError`. A layer that has a fallback then uses it."""
    # The name is absent when the `kernels` package is not installed.
    with patch.object(hub_kernels, "get_kernel_hub", _refuse, create=True):
        yield


def _refuse(repository: str, **_options: Any) -> NoReturn:
    raise InputError(f"the model needs the kernel {repository} from the Hub, which runs only with --trust-remote-code")
