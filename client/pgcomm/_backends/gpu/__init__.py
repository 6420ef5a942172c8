"""The GPU back end: NCCL through CuPy. Its modules are imported when the first GPU array arrives.

NCCL compares nothing, matches by order alone and has no deadlines, so the ranks do that on the host.
`collectives` and `messages` start operations, `launch_order` keeps their kernels from waiting for each other,
an `owner` thread for each device makes the calls that may block, and the `steward` ends operations.
"""
