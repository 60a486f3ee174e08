"""What the timeline of a watched training shows."""
