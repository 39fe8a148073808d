"""One reader per container. Each only yields recordings; what their keys and flags mean is decided elsewhere."""
