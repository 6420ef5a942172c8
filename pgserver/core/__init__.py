"""The daemon's state and rules. Nothing here touches a socket, a clock or a source of randomness."""
