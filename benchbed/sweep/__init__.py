"""The driver: expands axes, supervises workers, and runs cases here or on a cluster."""
