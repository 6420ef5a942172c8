"""Moves a model's named arrays: within a group (`broadcast`), or from a publisher to its subscribers.

A version is a set of `blocks` that some processes hold, and a `manifest` says who holds which. Each receiver
makes a `plan` of the pieces that it needs, in buckets, and requests each bucket from a holder (`transfer`).
The holder is a rank of the publisher, or another subscriber that is receiving the same buckets (`relay`).

The two sides find each other through a `topic` in the store. Then each subscriber has a group of its own with
the publisher, a `feed`, so that its failure harms nobody else. The ranks of one subscriber vote on whether an
update has succeeded (`replica`).

Checking the caller's arrays, copying them for `keep`, and calling the caller's iterators and callbacks happen
on the caller's thread. All else that publishers and subscribers do runs on the background thread.
"""
