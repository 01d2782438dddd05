"""From logged values to rows: meters that merge, and the history file."""
