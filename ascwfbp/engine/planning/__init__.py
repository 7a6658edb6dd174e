"""Takes a running job from its first steps to the schedule that it keeps."""
