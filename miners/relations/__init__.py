"""The one rule that says which pairs are positive, negative or unknown."""
