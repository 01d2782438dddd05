"""Looks at the user's running function, as a debugger does: its frames, and its bytecode."""
