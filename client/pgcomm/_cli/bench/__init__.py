"""Workloads whose results are checked, and their timing."""
