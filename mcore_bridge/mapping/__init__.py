"""Which part of which tensor goes where. Pure: nothing here touches a file."""
