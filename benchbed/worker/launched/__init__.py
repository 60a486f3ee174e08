"""Measures a script that a launcher starts, in whichever processes it trains.

The driver's worker becomes the `Launcher`. Each process that trains becomes a `Trainee`, with a
`Session` of its own. docs/architecture.md has the whole picture.
"""
