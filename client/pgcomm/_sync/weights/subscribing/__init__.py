"""The server's side. `subscriber` runs on the caller's thread, and `session` on the background thread."""
