"""Whether two settings are the same, be they numbers, functions or objects of the user's."""
