"""Finds code that someone else has put into a model's forward pass.

A hook or a `forward` is foreign if it comes from neither transformers, a library that builds on it, nor this package.
Such code expects what stock transformers gives it: `x[:, -1]` is a prompt's last token only if the row runs alone.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from torch import nn

# What these libraries add treats every token alike, and follows from the model's config.
_MODEL_LIBRARIES = frozenset(
    {"accelerate", "bitsandbytes", "compressed_tensors", "kernels", "lab", "peft", "torch", "torchao", "transformers"}
)
# Torch keeps a module's hooks in these dictionaries.
_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def first_foreign_hook(model: Any) -> str | None:
    """Say where the model has a foreign hook, or a module with a foreign `forward`. None means that it has none."""
    if _has_foreign_hook(_global_tables()):
        return "a hook on every module"
    # An installed architecture may come from a package of its own, but a script's classes change from run to run.
    libraries = _MODEL_LIBRARIES | ({_library(type(model))} - {"__main__"})
    is_quantised = getattr(model.config, "quantization_config", None) is not None
    for name, module in model.named_modules():
        place = name or "the model"
        if _has_foreign_hook(_tables(module)):
            return f"a hook on {place}"
        # Any package may supply a quantised linear layer, so only a `forward` that replaces its own counts.
        is_quantised_layer = is_quantised and hasattr(module, "in_features") and "forward" not in vars(module)
        if not is_quantised_layer and is_foreign(module.forward, libraries):
            return f"a forward of your own on {place}"
    return None


def has_observer(model: nn.Module) -> bool:
    """Say whether the model has a hook that is marked with `only_observes`."""
    tables = [*_global_tables(), *_all_tables(model)]
    return any(_only_observes(hook) for table in tables for hook in table.values())


def foreign_hooks_removed(model: nn.Module) -> AbstractContextManager[None]:
    """Take the user's hooks off for the lab's own checks of the model, so that they neither see nor sway those."""
    tables = [*_global_tables(), *_all_tables(model)]
    return _hooks_removed(tables, lambda _key, hook: is_foreign(hook) or _only_observes(hook))


def later_hooks_remover(model: nn.Module) -> Callable[[], AbstractContextManager[None]]:
    """Return a context manager that takes off, for its block, every hook that was added after this call."""
    tables = _all_tables(model)
    # Torch numbers hooks with one counter for all modules.
    earlier_keys = {key for table in tables for key in table}
    return partial(_hooks_removed, tables, lambda key, _hook: key not in earlier_keys)


@contextmanager
def _hooks_removed(tables: list[dict[int, Any]], is_unwanted: Callable[[int, Any], bool]) -> Iterator[None]:
    affected = [table for table in tables if any(is_unwanted(key, hook) for key, hook in table.items())]
    originals = [dict(table) for table in affected]
    try:
        for table, hooks in zip(affected, originals, strict=True):
            for key, hook in hooks.items():
                if is_unwanted(key, hook):
                    del table[key]
        yield
    finally:
        for table, hooks in zip(affected, originals, strict=True):
            # Hooks fire in the order of their table, so the table is filled again from its start.
            added_meanwhile = {key: hook for key, hook in table.items() if key not in hooks}
            table.clear()
            table.update(hooks | added_meanwhile)


def _tables(module: nn.Module) -> list[dict[int, Any]]:
    return [getattr(module, name) for name in _HOOK_TABLES]


def _all_tables(model: nn.Module) -> list[dict[int, Any]]:
    return [table for module in model.modules() for table in _tables(module)]


def _global_tables() -> list[dict[int, Any]]:
    return [getattr(nn.modules.module, f"_global{name}") for name in _HOOK_TABLES]


def _has_foreign_hook(tables: list[dict[int, Any]]) -> bool:
    return any(is_foreign(hook) for table in tables for hook in table.values())


def _only_observes(hook: Any) -> bool:
    # With this mark, a hook promises to change nothing, and to cope with rows that are packed.
    return getattr(hook, "only_observes", False)


def is_foreign(function: Any, libraries: frozenset[str] = _MODEL_LIBRARIES) -> bool:
    """Say whether a hook or a function comes from none of these libraries."""
    if _only_observes(function):
        return False
    # A decorator such as torch.no_grad puts a library's function around the user's.
    while function is not None:
        if _library(function) not in libraries:
            return True
        function = getattr(function, "__wrapped__", None)
    return False


def _library(code: Any) -> str:
    """Name the package that defines a class or function. `functools.wraps` cannot disguise a function's globals."""
    while isinstance(code, partial):
        code = code.func
    if isinstance(code, nn.modules.module._WrappedHook):
        code = getattr(code, "hook", code)
    module_name = getattr(code, "__globals__", {}).get("__name__") or getattr(code, "__module__", None) or ""
    return module_name.partition(".")[0]
