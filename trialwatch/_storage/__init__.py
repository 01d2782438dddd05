"""The storage layer: Optuna's schema through SQLAlchemy, with claims and leases."""
