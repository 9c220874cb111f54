"""Ways to bring a behaviour out, behind one interface, and a race between them at equal compute."""
