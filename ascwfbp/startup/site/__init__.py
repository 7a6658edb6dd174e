"""A folder for PYTHONPATH, which holds nothing that could hide a module of the script's."""
