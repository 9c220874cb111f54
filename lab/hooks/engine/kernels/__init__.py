"""Faster ways to compute a few stock modules. Each gives its module's own result up to rounding."""
