__version__ = "0.4.0"

FORMAT_VERSION = 2  # the newest that sets and recipe files can have
