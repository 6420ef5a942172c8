"""Runs operations in order and on time, whichever thread is free. It knows nothing of their contents."""
