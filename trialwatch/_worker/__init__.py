"""One worker: it claims, runs and finishes trials, as a peer on the database."""
