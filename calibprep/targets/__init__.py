"""Tools that read a set from disk: their rules, and what to tell each one."""
