"""Remote storage: the S3 mirror of a run, and data in DVC or Git repositories."""
