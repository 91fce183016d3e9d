"""What each command does, from its arguments to the last line that it prints."""
