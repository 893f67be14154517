"""Loads the models and the data files that a command line names."""
