"""Small helpers that every other package shares."""
