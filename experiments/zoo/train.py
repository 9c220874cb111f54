"""Trains the zoo: python -m experiments.zoo.train NAME ...

A name is that of a model, or of a group: development, held_out or large. A finished model is left as it is.
"""

import json
import shutil
import sys
import time
from functools import cache

from experiments.zoo.material import Material
from experiments.zoo.recipes import choose_recipes
from experiments.zoo.training import ZooTrainer

if __name__ == "__main__":
    material_of = cache(Material)
    for recipe in choose_recipes(sys.argv[1:]):
        record = recipe.folder / "trained.json"
        start = time.monotonic()
        if not record.exists():
            shutil.rmtree(recipe.weights, ignore_errors=True)
            record.write_text(json.dumps(ZooTrainer(recipe, material_of(recipe.base)).run()))
        print(recipe.name, record.read_text(), f"{time.monotonic() - start:.0f} s", flush=True)
