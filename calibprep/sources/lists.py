from calibprep.sources import MAX_LIST_BYTES  # MOVED
from calibprep.sources import find_listed as find_listed
from calibprep.sources import has_its_folder as has_its_folder
from calibprep.sources import read_list as read_list

MAX_BYTES = MAX_LIST_BYTES
