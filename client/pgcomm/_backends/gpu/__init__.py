"""The GPU back end: NCCL through CuPy. Its modules are imported when the first GPU array arrives.

`backend` holds the steps of an operation, which the engine runs and which never call CUDA. What may block is
left to an `owner` thread for each device.
"""
