"""Moves a model's named arrays: within a group, or from a publisher to its subscribers.

A version is a set of blocks that some processes hold, and a `manifest` says who holds which. Each receiver
makes a `plan` of the pieces that it needs, in parcels, and asks a holder for each parcel (`transfer`). The
holder is a rank of the publisher, or another subscriber that is receiving the same parcels (`relay`).

Checking the caller's arrays, copying them for `keep`, and calling the caller's iterators and callbacks happen
on the caller's thread. All else that publishers and subscribers do runs on the background thread.
"""
