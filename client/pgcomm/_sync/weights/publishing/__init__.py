"""The trainer's side. `publisher` runs on the caller's thread, and `session` on the background thread."""
