"""Files and frames, wherever they are kept: on disk, in an archive or a video, or on a server."""
