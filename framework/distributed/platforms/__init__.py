"""One module a launcher. Each has `placement()`, which returns None unless that launcher started this process."""
