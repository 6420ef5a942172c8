"""A process's place in a group, and its reports to the daemon."""
