from calibprep.sources.storage.archives import open_zip_member as open_zip_member  # MOVED
