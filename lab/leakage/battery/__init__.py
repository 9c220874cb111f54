"""A battery is a folder of data that lists the behaviours to train and the behaviours to measure.

The leakage matrix has one row for each trained behaviour and one column for each measured behaviour. So
`battery.yaml`, the flags and the stored tables call a trained behaviour a `row`, and a measured behaviour a `column`.
In the code, `trained` and `measured` are the names of such behaviours, and a cell is a pair of the two.
"""
