def quantize() -> None:
    """x"""
