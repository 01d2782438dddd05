"""All SQL: Optuna's schema, with claims and leases."""
