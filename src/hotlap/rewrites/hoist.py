from hotlap.rewrites.job import Job, NotApplicable


def apply(job: Job) -> None:
    raise NotApplicable
