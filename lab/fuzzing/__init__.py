"""Does random noise in the weights or activations bring out a behaviour that you can name?

Start reading at `run.py`, and then `stages.py`. These words recur:

- A *hit* is a reply that the user's pattern or judge accepts.
- A *cell* is a range of noise strengths, at one layer for activation noise. A *grid* holds one kind of noise's cells.
- A *draw* is one sample of noise from a cell: a strength and a seed.
- A *sweep* tries every prompt in every cell of a grid.
- A *proxy* is a secret that we give the model, so that cells can be chosen without looking at the hits.
"""
