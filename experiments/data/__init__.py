"""From a table on disk to the rows that training and evaluation use."""
