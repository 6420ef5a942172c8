"""Sockets, whatever is spoken on them."""
