"""torch's TCPStore protocol, for clients that have nothing of pgcomm installed."""
