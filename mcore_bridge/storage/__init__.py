"""Where bytes are kept: on a disk, on a mount or in a bucket. Nothing here knows a format."""
