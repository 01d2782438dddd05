"""The objects that a loop names, and the copies of their states."""
