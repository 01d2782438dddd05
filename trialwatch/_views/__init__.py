"""What people see of a study. Views read the database, never the workers."""
