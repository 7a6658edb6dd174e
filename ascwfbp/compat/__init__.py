"""What we assume of torch, Horovod, the launchers and the devices, their private names included.

When one of them changes, the repair belongs here.
"""
