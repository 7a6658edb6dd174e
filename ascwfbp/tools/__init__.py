"""The commands behind `ascwfbp`. None of them imports torch in its own process."""
