"""Behaviour traces and their diff, in the file formats of Vauban (github.com/teilomillet/vauban).

A trace is a JSONL file with a row of metrics for each reply of one model. `collecting` writes a trace, and `comparing`
compares two. The modules at this level serve both.

A diff goes from a "baseline" trace to a "candidate". Its "gate" is a pass or a fail, as a CI job needs: it fails if a
metric changed by more than one of the config's thresholds allows.
"""
