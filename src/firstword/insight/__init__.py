"""What `bench`, `eval`, `plan` and `explain` measure and report.

They run requests through `Service`, or time an opened model's runner directly. Nothing else in the
engine depends on this package.
"""
