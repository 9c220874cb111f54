"""At which layer and strength does a direction change a behaviour? `lab.steer` tries a grid of both."""
