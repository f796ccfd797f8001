"""Everything that needs a GPU, in one command that downloads nothing."""
