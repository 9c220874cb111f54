"""Samples rollouts in an environment, and turns them into contexts."""
