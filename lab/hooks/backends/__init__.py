"""Engines that run rows in other processes."""
