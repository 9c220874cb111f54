"""`lab diff` compares two traces. It needs neither a model nor torch."""
