"""Tables as users save them: kernel timings, and samples."""
