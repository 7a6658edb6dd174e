"""`ascwfbp estimator`: trains the estimator of fused regions' times."""
