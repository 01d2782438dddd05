"""What runs next, and whether a trial goes on."""
