"""The commands behind `ascwfbp`. Each is imported only when it is run, as torch loads slowly."""
