"""Programs and cases that run on real ranks. The tests one folder up launch them."""
