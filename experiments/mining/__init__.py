"""`hardneg mine`: from a table and its vectors, or a model, to a file that any trainer takes."""
