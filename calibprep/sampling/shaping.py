"""MOVED to sample_spec.py."""

from calibprep.sampling.sample_spec import SampleSpec

Shaping = SampleSpec  # MOVED
