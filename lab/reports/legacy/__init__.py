"""The reports that are not yet built from `lab.reports.model`. This package goes when the last one is."""

import re
from importlib import import_module
from pathlib import Path

_FUNCTIONS = {
    **{kind: f"auditing:{kind}" for kind in ("audit", "elicit", "sandbagging", "defection")},
    **{kind: f"circuits:{kind}" for kind in ("patch", "attribute")},
    **{kind: f"summaries:_{kind}" for kind in "capture steer steer_ab persona projection view probe bakeoff".split()},
    **{kind: f"fuzzing:_{kind}" for kind in ("fuzz", "organism", "combine")},
    "shift": "summaries:_projection", "matrix": "leakage:summary", "predict": "predicted:summary",
    "predict_data": "predicted:data_summary", "score": "leaderboard:summary", "weights": "weights:summary",
    "rollouts": "forecasts:rollouts", "map": "forecasts:answer_map", "forecast": "forecasts:forecast", "behaviour": "",
}
_FOLDED = re.compile(r"<h2[^>]*>(What this cannot show|How it was run)</h2>(.*?)(?=<h2|<footer)", re.DOTALL)


def _get(name):
    module, _, item = name.partition(":")
    found = import_module(f"lab.reports.legacy.{module}")
    return getattr(found, item) if item else found


class _Lazy:
    def __init__(self, name):
        self.name = name

    def __getattr__(self, item):
        if item.startswith(("_", "jinja", "unsafe", "alters")):
            raise AttributeError(item)
        return getattr(_get(self.name), item)

    def __call__(self, *arguments):
        return _get(self.name)(*arguments)


class Legacy:
    def __init__(self, result, run):
        self.run, self.kind, self.summary, self.document = run, run.manifest().kind, None, None
        if self.kind == "behaviour":
            result = getattr(result, "root", result)
            self.document = _get("behaviour:of_diff" if type(result).__name__ == "DiffResult" else "behaviour:of_trace")(result)
            self.summary, self.values = self.document.summary, {"document": self.document}
        elif _FUNCTIONS[self.kind].startswith("fuzzing"):
            self.values = None
        else:
            self.summary = _get(_FUNCTIONS[self.kind])(run)
            self.values = self.summary._asdict()

    def _render(self, **more):
        from jinja2 import Environment, PackageLoader, StrictUndefined

        from lab.files.reading import describe_left_out
        from lab.reports.text import last_turn

        pages = Environment(loader=PackageLoader("lab.reports", "templates/legacy"), autoescape=True, undefined=StrictUndefined, trim_blocks=True)
        pages.filters.update(percent="{:.1%}".format, last_turn=last_turn, figure=_get("summary:figure"), shaded=lambda x: _get("shading:shaded")(x), describe_left_out=describe_left_out)
        names = "leaderboard leakage predicted auditing circuit_pictures forecasts forecast_pictures weights weight_pictures".split()
        pages.globals.update({name: _Lazy(name) for name in names}, draw=_Lazy("study_pictures"), lens_table=_Lazy("summaries:lens_table"), matrix_track=_Lazy("matrix_picture:matrix_track"))
        pages.globals.update(self.values or _get(_FUNCTIONS[self.kind])(self.run), run=self.run.manifest(), **more)
        return pages.get_template(f"{self.kind}.html").render()

    def write(self, run, target):
        from lab.reports.text import visible
        from lab.runs.folder import make_folder

        page = self._render(frame="base.html")
        make_folder(target.path)
        if self.document and self.document.markdown_file:
            target.write(Path(self.document.markdown_file).name, _get("document:markdown")(self.document))
        return target.write("report.html", visible(page))

    def fragment(self, run, tables):
        from lab.reports.text import visible

        page = self._render(frame="fragment.html", tables=tables, folder=run.is_kept and run.path)
        return visible(_FOLDED.sub(r"<details><summary>\1</summary>\2</details>", page))

    def show(self):
        from lab.reports.console import print_table, say
        from lab.reports.model import Table

        if self.summary is None:
            return _get("fuzzing:show")(self.run.path)
        say(self.summary.finding, style="bold")
        if self.summary.table:
            print_table(Table(*self.summary.table))
        for line in self.summary.details:
            say(line)
