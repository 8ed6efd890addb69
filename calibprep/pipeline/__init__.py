"""The one path from a source to a set: order, decode, fit, values, file."""
