"""How a run recognises a judge, a proxy or an encoder that the user wrote.

Its code can change, and so can a file or a service that it reads, under the same name. So nothing that it gave earlier
is reused, unless it has a `version` with which the user vouches for it.
"""


def name_of(plugin: object) -> str:
    """Name a function or an object in a way that is the same in the next process."""
    return with_version(getattr(plugin, "__qualname__", type(plugin).__qualname__), plugin)


def with_version(name: str, plugin: object) -> str:
    version = getattr(plugin, "version", None)
    return name if version is None else f"{name} (version {version})"


def is_repeatable(*plugins: object) -> bool:
    """Say whether each of these is sure to do what it did in an earlier run. A None is skipped."""
    return all(plugin is None or _is_repeatable(plugin) for plugin in plugins)


def _is_repeatable(plugin: object) -> bool:
    # A user's subclass of one of ours can do anything, so it does not inherit the promise.
    is_ours = type(plugin).__module__.startswith("lab.")
    if is_ours:
        return getattr(plugin, "repeatable", True)
    return getattr(plugin, "version", None) is not None
