"""Behaviour traces and their diff, in the file formats of the tool Vauban.

A trace is a JSONL file with a row of metrics for each reply of one model. `collecting` writes a trace, and `comparing`
compares two. The modules at this level serve both.
"""
