"""The checks, in the order in which they run. A lost rank ends a job, so each fault has its own."""

CHECKS = {
    "collectives": "each collective on two NCCL lanes",
    "tuned": "the default optimizer, through its profile and tuning",
    "backward": 'sync="backward" with torch\'s clipping',
    "wrapper": "ascwfbp.DistributedDataParallel with no_sync(), through its tuning",
    "uneven": "accumulation, and layers that one rank skips, beside the script's all-reduces",
    "scaler": "16-bit autocast with GradScaler and a fused optimizer",
    "join": "two optimizers, and join() after uneven data",
    "mixed": "layers on the CPU and on the GPU, with reentrant checkpoints",
    "gloo": 'transport="gloo"',
    "overlap": "overlap=model",
    "tables": "touched rows, a tied table, and clipping under overlap=model",
    "shard": "shard=True",
    "both": "overlap=model with shard=True",
    "wire": 'wire="int8" with overlap=model and clipping',
    "waits": "the host's waits in a steady step",
    "speed": "a step against DDP's",
    "program": "ascwfbp.program",
    "parallelize": "ascwfbp.parallelize",
    "compile": "ascwfbp.compile",
    "killed": "a rank that is killed in mid-backward",
    "frozen": "a rank that freezes in mid-backward",
    "stuck": "a rank that freezes while the other synchronizes its GPU",
}
FAULTS = ("killed", "frozen", "stuck")
