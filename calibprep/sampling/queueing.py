from calibprep.sampling.regions import Item as Item  # MOVED
