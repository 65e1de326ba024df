"""A plan's winner as plain files, for a program that has no hotlap in it."""
