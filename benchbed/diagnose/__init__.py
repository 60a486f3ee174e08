"""`verify`, `profile` and `doctor`, which look for faults and costs, and keep no timings."""
