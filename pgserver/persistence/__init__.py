"""Making the core's journal durable."""
