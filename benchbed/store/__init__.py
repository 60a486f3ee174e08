"""Run folders, and the formats of other tools."""
