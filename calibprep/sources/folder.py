from calibprep.sources import is_our_set as is_our_set  # MOVED
