"""The frameworks' classes on our engine. Only a framework's own module imports it."""
