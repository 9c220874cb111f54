"""Holds docs/reference.md against the code. `python -m tests.docs.signatures` brings the page up to date."""

import inspect
import re

import lab
from tests.docs.pages import ROOT

PAGE = ROOT / "docs/reference.md"
_ENTRY = re.compile(r"^\| `([\w.]+)(\(.*?\))?` \| (.*) \| (.*) \|$", re.MULTILINE)
_LINK = re.compile(r"\]\([\w-]+\.md")


def public():
    """Each public name, as the page spells it, with what it names."""
    found = {}
    for name, item in _members("lab", lab):
        found[name] = item
        if inspect.isclass(item) and item is not lab.AnswerKey:  # Its methods stand under Environment.
            for member, value in vars(item).items():
                is_method = inspect.isfunction(value) or isinstance(value, classmethod | staticmethod | property)
                is_public = member == "__call__" or not member.startswith(("_", "model_post_init"))
                if is_method and is_public:
                    found[f"{item.__name__}.{member}"] = getattr(item, member)
    return found


def signature(item):
    """Without types. Empty for what a user does not call."""
    if not callable(item) or item is lab.InputError or getattr(item, "_is_protocol", False):
        return ""
    parameters = [p for p in inspect.signature(item).parameters.values() if p.name != "self"]
    if any(p.name.startswith("_") for p in parameters):
        return ""
    return str(inspect.Signature([p.replace(annotation=p.empty, default=_shown(p.default)) for p in parameters]))


def faults(text):
    code, entries = public(), _ENTRY.findall(text)
    listed = [name for name, *_ in entries]
    found = [f"add: {_new_line(name, item)}" for name, item in code.items() if name not in listed]
    for name, shown, described, page in entries:
        if name not in code or listed.count(name) > 1:
            found.append(f"remove {name}, which is not public or stands twice")
        elif (shown, described) != (signature(code[name]), summary(code[name])):
            found.append(f"change to: {_new_line(name, code[name], page)}")
        elif not _LINK.search(page):
            found.append(f"link {name} to its page, and put it in its section")
    return found


def updated(text):
    """New names go at the end, and still need their place and link."""
    code = public()
    text = _ENTRY.sub(lambda m: _new_line(m[1], code[m[1]], m[4]) if m[1] in code else m[0], text)
    listed = {name for name, *_ in _ENTRY.findall(text)}
    return text + "".join(f"{_new_line(name, item)}\n" for name, item in code.items() if name not in listed)


def _members(prefix, module):
    for name in module.__all__:
        item = getattr(module, name)
        yield from _members(f"{prefix}.{name}", item) if inspect.ismodule(item) else [(f"{prefix}.{name}", item)]


def summary(item):
    """The first line of the docstring, so that each name is described once."""
    if item is lab.geometry.METRICS:
        return "The names of the distances."
    return (inspect.getdoc(item) or "WHAT IT DOES").splitlines()[0].replace("|", "\\|")


def _new_line(name, item, page="PAGE"):
    return f"| `{name}{signature(item)}` | {summary(item)} | {page} |"


class _Bare(str):
    __repr__ = str.__str__


def _shown(default):
    if default is lab.geometry.METRICS:
        return _Bare("METRICS")
    if repr(default) == "<factory>":
        return _Bare("...")
    return _Bare(default.__name__) if inspect.isfunction(default) else default


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text()))
    print(*faults(PAGE.read_text()), sep="\n")
