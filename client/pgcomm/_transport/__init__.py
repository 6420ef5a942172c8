"""Ordered streams of messages between two ranks, and how they are opened."""
