"""Output formats as data: one incremental parser, and each format's grammar."""
