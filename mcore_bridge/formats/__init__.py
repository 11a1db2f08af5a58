"""The bytes of each checkpoint format. Nothing here knows what a tensor means."""
