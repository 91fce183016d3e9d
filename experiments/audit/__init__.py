"""`hardneg audit`: how many mined negatives are in fact matches, and which."""
