"""Process groups, and the functions that act on the default one."""
