"""One algorithm a file. The order of an optimizer's stages is a checkpoint format."""
