"""The forms of `read`. A new one is a file here, and an entry in a table of `table.py`."""
