"""`ascwfbp install-horovod`: builds Horovod for the installed torch."""
