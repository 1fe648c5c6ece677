"""Files, HTTP, archives and credentials."""
