"""Work, the background thread, and the engine that runs operations in order and on time."""
