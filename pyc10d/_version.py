__version__ = "0.2.0"

# Of the files that PYC10D_TRACE writes.
TRACE_FORMAT, TRACE_VERSION = "pyc10d trace", 1
