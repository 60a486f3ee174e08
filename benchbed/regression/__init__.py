"""Did it get slower? The gate, the comparison of stored runs, and history."""
