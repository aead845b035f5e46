"""What `load` and `Model` are made of: from a source to a compiled model, and calls into it."""
