"""Starts and supervises the ranks of one host."""
