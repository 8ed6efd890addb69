from calibprep.sources.source import composed as composed  # MOVED
from calibprep.sources.source import path_parts as path_parts
