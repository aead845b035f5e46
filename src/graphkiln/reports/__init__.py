"""What the commands inspect, profile and verify find out about a model."""
