"""How far apart does a model hold two conditions? The names here need no model.

A condition is a context that asks for a behaviour, such as a system prompt. Its cloud holds one activation for each of
a shared list of questions. A metric gives a distance between two clouds. `bakeoff.py` is the place to start.
"""

from lab.geometry.conditions import Condition, read_conditions, read_measured
from lab.geometry.grid import compare
from lab.geometry.metrics import METRICS, distance
from lab.geometry.scoring import score

__all__ = ["METRICS", "Condition", "compare", "distance", "read_conditions", "read_measured", "score"]
