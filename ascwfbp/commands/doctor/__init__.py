"""`ascwfbp doctor`: checks what a job needs, and gives the fixes."""
