"""Which direction carries a trait? `lab.persona` extracts it as in "Persona Vectors" (arXiv 2507.21509)."""
