"""Running out of memory, as each backend reports it."""

_SIGNS = (
    "MemoryError",
    "out of memory",
    "can't allocate memory",
    "CUBLAS_STATUS_ALLOC_FAILED",
    "CUDNN_STATUS_NOT_SUPPORTED",
)


def is_out_of_memory(error: BaseException) -> bool:
    """By its text, which is also how an error from another rank arrives."""
    return any(sign in f"{type(error).__name__} {error}" for sign in _SIGNS)
