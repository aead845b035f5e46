"""Times engines against each other, for `graphkiln bench` and the benchmark suite."""
