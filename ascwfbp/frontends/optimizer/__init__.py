"""`ascwfbp.Optimizer`, which takes the place of `hvd.DistributedOptimizer`."""
