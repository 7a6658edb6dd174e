"""What each benchmark compares. A suite returns figures, and formats none."""
