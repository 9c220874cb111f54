"""Reads matrices and predictions as users save them from a spreadsheet."""
