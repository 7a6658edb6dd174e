"""Made-up files in each tool's format, written from the values that a reader must return."""

import json

from hypothesis import HealthCheck, settings

POINTS = [(8, 50.25), (4096, 61.5), (1048576, 1100.75), (67108864, 67200.5)]  # Bytes, us.

seeded = settings(
    max_examples=40,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)


def in_seconds(points):
    return tuple((size, float(f"{time:.2f}e-6")) for size, time in points)


def nccl(points=POINTS, ranks=4, *, listed=True, middle="sum -1", traffic=None):
    """`middle` is the redop and the root, which older versions and other collectives lack."""
    traffic = 2 * (ranks - 1) / ranks if traffic is None else traffic
    lines = [f"# nThread 1 nGpus 1 minBytes 8 maxBytes {points[-1][0]} step: 2(factor)", "#"]
    lines += [f"#  Rank {r:2} Group  0 Pid 7 on host{r} device  0" for r in range(ranks * listed)]
    names = "  ".join(["redop", "root"][: len(middle.split())])
    lines += [
        "#                            out-of-place        in-place",
        f"#  size  count  type  {names}" + "  time  algbw  busbw  #wrong" * 2,
        "#   (B)  (elements)" + "  (us)  (GB/s)  (GB/s)" * 2,
    ]
    for size, time in points:
        both = (
            f"{t:9.2f} {size / t / 1e3:7.2f} {size / t / 1e3 * traffic:7.2f}  0"
            for t in (time, time / 2)
        )
        lines.append(f"{size:12} {size // 4:10}  float  {middle} {' '.join(both)}")
    return "\n".join([*lines, "# Out of bounds values : 0 OK", "# Avg bus bandwidth : 1.5", ""])


def nccl_json(points=POINTS, processes=4, gpus=1, *, groups=1, program="all_reduce", **fields):
    """As `-J` writes it, with one device listed for each process."""
    ranks = processes * gpus // groups
    results = []
    for size, time in points:
        algbw = size / time / 1e3
        timed = {"time": time, "alg_bw": algbw, "bus_bw": algbw * 2 * (ranks - 1) / ranks}
        result = {"size": size, "type": "float", "redop": "sum", "root": "    -1"}
        results.append({**result, "out_of_place": timed, "in_place": {"time": 1.0}, **fields})
    devices = [{"rank": p * gpus, "group": p % groups} for p in range(processes)]
    config = {"nthreads": 1, "ngpus": gpus, "devices": devices}
    about = {"args": [f"build/{program}_perf"], "env": ["PS1=# "], "nccl_version": 22800}
    return json.dumps({**about, "config": config, "results": results}, indent=1)


def osu(points=POINTS, name="Allreduce Latency", *, full=False):
    more = "   Min Latency(us)   Max Latency(us)  Iterations" * full
    rows = [f"{size:<10}{time:18.2f}" + "  0.01  999999.00  100" * full for size, time in points]
    return "\n".join([f"# OSU MPI {name} Test v7.4", f"# Size  Avg Latency(us){more}", *rows, ""])


def imb(points=POINTS, ranks=4, name="Allreduce"):
    rule = "#" + "-" * 40
    head = [rule, f"# Benchmarking {name}", f"# #processes = {ranks}", rule]
    head.append("       #bytes #repetitions  t_min[usec]  t_max[usec]  t_avg[usec]")
    rows = [
        f"{size:13}  1000 {time / 2:12.2f} {time * 2:12.2f} {time:12.2f}" for size, time in points
    ]
    return "\n".join([*head, *rows, ""])


def table(points=POINTS):
    return "bytes,time_us\n" + "".join(f"{size},{time:.2f}\n" for size, time in points)


def node(number, description, forward, backward, size):
    return (
        f"node{number} -- {description} -- forward_compute_time={forward:.3f}, "
        f"backward_compute_time={backward:.3f}, activation_size=[4.0; 8.0], "
        f"parameter_size={size:.3f}\n"
    )


GRAPH = (
    node(10, "Linear(in_features=4, out_features=2)", 1, 2, 4000)
    + node(1, "Input", 500, 0, 0)
    + node(3, "ReLU(inplace)", 0.5, 0.25, 0)
    + node(2, "Conv2d(3, 8, kernel_size=(3, 3))", 2, 4, 1000)
    + "\tnode3 -- node10\n\tnode1 -- node2\n\tnode2 -- node3"
)
