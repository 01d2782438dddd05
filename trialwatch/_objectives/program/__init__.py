"""Any program as the objective: its command line, its process, and the numbers that it gives."""
