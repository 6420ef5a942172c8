"""The pgcomm daemon. Its interface is the `pgserver` command; its modules are internal."""
