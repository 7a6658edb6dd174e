"""`ascwfbp compare`: is it worth it for my job?"""
