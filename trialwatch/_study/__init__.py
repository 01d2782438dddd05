"""The stored study: opening it, finishing its trials, and clearing their folders."""
