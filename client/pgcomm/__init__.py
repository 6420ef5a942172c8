"""Collective communication for asyncio programs."""
