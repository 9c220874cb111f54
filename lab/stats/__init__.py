"""The statistics that all studies share: rates, means and their 95% intervals.

A cluster is a set of values that are not independent of one another, such as the replies to one prompt. Intervals
count clusters, not values. docs/intervals.md describes each method and how often it covers the truth.
"""
