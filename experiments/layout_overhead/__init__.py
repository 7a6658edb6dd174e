"""What running a layout costs where the plan is plain data parallelism, or one process."""
