"""What holds a process's memory: at a peak, as it grows, and when it runs out."""
