"""Finding the fastest correct recipe: proposing, trying in workers, racing and confirming."""
