"""The structural parts, each joined with its items into a `Program`."""
