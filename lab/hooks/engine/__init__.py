"""The engine, which runs rows in batches and does their shared work once."""
