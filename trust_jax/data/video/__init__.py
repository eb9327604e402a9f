"""Video in and out: files, folders of frames, cameras and network streams."""
