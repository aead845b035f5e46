"""What lies behind the `pyinfinitensor` package."""
