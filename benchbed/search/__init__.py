"""Searches, which choose their cases as they go, where a sweep measures a fixed grid."""
