"""One module per change to a graph. Each has `apply(job, **settings)`, which writes the new model into `job.folder`."""
