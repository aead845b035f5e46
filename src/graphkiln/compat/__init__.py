"""Other engines' interfaces, over Graphkiln."""
