"""What any program needs from the operating system: atomic files, cache entries and child processes."""
