"""Work spread over Ray workers, each with its own copy of the model."""
